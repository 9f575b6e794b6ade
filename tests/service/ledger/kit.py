"""Opening ledgers that earlier versions wrote."""

import shutil
from pathlib import Path

from alembic import command, config
from sqlalchemy import MetaData, create_engine, insert, null, select, text

from ckptforge.ledger import database


def as_far_as(now, then):
    """`now` without the keys that have been added since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: as_far_as(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        return list(map(as_far_as, now, then))
    return now


def restore(file, url):
    """For PostgreSQL, the file's rows go into the tables of the revision that wrote it."""
    if url.startswith("sqlite:///"):
        shutil.copyfile(file, url.removeprefix("sqlite:///"))
        return
    source, target = create_engine(f"sqlite:///file:{file}?immutable=1&uri=true"), database.Database(url).engine
    (tables := MetaData()).reflect(source)
    with source.connect() as reading, target.begin() as writing:
        setup = config.Config(attributes={"connection": writing})
        setup.set_main_option("script_location", str(Path(database.__file__).with_name("migrations")))
        command.upgrade(setup, reading.scalar(select(tables.tables["alembic_version"])))
        (made := MetaData()).reflect(writing)
        for table in made.sorted_tables:
            writing.execute(table.delete())
            for row in reading.execute(select(tables.tables[table.name])).mappings():
                writing.execute(insert(table).values({key: null() if it is None else it for key, it in row.items()}))
        writing.execute(text("SELECT setval(pg_get_serial_sequence('jobs', 'serial'), max(serial)) FROM jobs"))
    source.dispose()
    target.dispose()


def assert_found_by_what_it_shows(api, jobs):
    for job in jobs:
        source, output = job["recipe"]["source"]["uri"], job["recipe"]["output"]["uri"]
        query = {name: job[name] for name in ("status", "owner", "run", "batch") if job[name]}
        query |= {"q": f"{source} {job['id']}", "source": source, "output": output, "created_after": job["created_at"]}
        query |= {f"metadata.{key}": value for key, value in job["metadata"].items()}
        assert api.get("/v1/jobs", params=query).json()["data"] == [job]
