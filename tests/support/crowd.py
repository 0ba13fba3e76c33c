"""Many runs at little cost: one is simulated, and the others are copies of it."""

from datetime import timedelta

import orchestrator


def crowd(office, count):
    """Store runs `r000` and on, named `job-0` to `job-2` in turn, of which each is an hour newer than the last."""
    launched = orchestrator.launch(office.job)
    office.finish()
    run = office.database.get(launched.id)
    with office.database.transaction():
        for number in range(count):
            job = run.job.but(name=f"job-{number % 3}", tags={"half": "ab"[number % 2]})
            began = run.created_at - timedelta(hours=count - number)
            office.database.add(run.but(id=f"r{number:03}", workload=run.workload.but(job=job), created_at=began))
    return run
