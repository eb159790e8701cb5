-- Both modes keep a group's position in one table. Embedded, a feed has one partition.
INSERT OR REPLACE INTO group_positions SELECT feed, subscriber, 0, record FROM positions;
DROP TABLE positions;
