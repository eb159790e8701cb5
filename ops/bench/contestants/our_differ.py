"""Our differ stage, until it has reported so many polls: FEED POLLS. Redis's CPU time counts."""

import sys
import threading

import redis
from marks import mark

from streams.feed.connections import Connections
from streams.feed.file import load_feed
from streams.modes import choose_mode
from streams.stages.differ.worker import PartitionWorker

connections, stop = Connections.from_environment(), threading.Event()
client = redis.Redis.from_url(connections.redis_url)
handle, marks = PartitionWorker.handle, []


def mark_with_redis(**counts):
    used = client.info("cpu")
    mark(used["used_cpu_sys"] + used["used_cpu_user"], **counts)
    marks.append(counts)
    if len(marks) > int(sys.argv[2]):
        stop.set()


def marked(worker, inputs):
    if not marks:
        mark_with_redis()
    for step in handle(worker, inputs):
        if step.report:
            counts = step.report.counts
            mark_with_redis(new=counts.new, changed=counts.changed, deleted=counts.deleted)
        yield step


PartitionWorker.handle = marked
choose_mode().service("differ", load_feed(sys.argv[1]), stop, rebuild=False).run()
