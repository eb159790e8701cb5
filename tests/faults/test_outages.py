"""Each server goes away under each service, and comes back."""

import pytest
from faults.scenes import await_history, complaint, rows
from harness import eventually


@pytest.mark.long
@pytest.mark.timeout(400)
def test_services_outlast_each_server(own_stack):
    stack, project = own_stack
    project.configure(top='every = "0.3s"')
    project.write(rows(0))
    services = poller, differ, writer = list(map(project.start, ("poll", "diff", "ledger write")))
    await_history(project, 0)

    outages = (
        (stack.redis, "STREAMS_REDIS_URL", [differ]),
        (stack.postgres, "STREAMS_DATABASE_URL", [poller, writer]),
        (stack.kafka, "STREAMS_KAFKA", services),
    )
    for number, (server, setting, affected) in enumerate(outages, 1):
        said = {service: len(service.events("stage.waiting")) for service in services}

        def news(service, said=said):
            return service.events("stage.waiting")[said[service] :]

        server.kill()
        assert setting in complaint(project.call("run", "--once", status=1).stderr)
        project.write(rows(number))
        for service in affected:
            assert setting in eventually(lambda service=service: news(service))[0]["reason"]
        assert [len(news(s)) for s in services] == [s in affected for s in services]

        server.start()
        await_history(project, *range(number + 1))
        for service in services:
            waits = said[service] + len(news(service))
            eventually(lambda s=service, waits=waits: len(s.events("stage.resumed")) == waits)

    assert [service.stop() for service in services] == [0, 0, 0]
    assert project.results("ledger verify")[0]["entries"] == 80

    # Services that start before their servers wait too, and can be stopped while they do.
    for server, _, _ in outages:
        server.kill()
    project.write(rows(4))
    early, impatient = project.start("run"), project.start("run")
    for service in (early, impatient):
        eventually(lambda service=service: len(service.events("stage.waiting")) == 3)
    assert impatient.stop() == 0
    stack.up()
    await_history(project, *range(5))

    stack.kafka.kill()
    assert early.stop() == 0
    assert stack.postgres.password not in "".join(s.stderr for s in (*services, early))
