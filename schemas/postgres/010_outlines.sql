-- What a reader needs of each feed's settings, so that the feed's name is enough.
CREATE TABLE outlines (
    feed TEXT COLLATE "C" PRIMARY KEY,
    record TEXT NOT NULL
);
