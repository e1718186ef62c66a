"""Passes Perdure's tables on from one test to the next, since making them takes longer than most tests do."""

import time
from contextlib import contextmanager

from perdure_checkpoint.opening import open_backend
from perdure_session import History
from perdure_session.database.owners import end_leases

# Makes a used schema like `model` again, and gives it a new name. TRUNCATE, unlike DELETE, leaves no dead rows that
# could sway a later test's plans or the order of its rows.
_RENEW = """
CREATE FUNCTION model.renew(used text, wanted text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    space oid := used::regnamespace;
    part text;
BEGIN
    PERFORM set_config('search_path', used, true);
    EXECUTE format('TRUNCATE %s CASCADE', (SELECT string_agg(name, ', ') FROM model.written_tables(space) name));
    FOR part IN SELECT model.written_tables('model'::regnamespace) LOOP
        EXECUTE format('INSERT INTO %1$I SELECT * FROM model.%1$I', part);
    END LOOP;
    UPDATE key_salt SET salt = gen_random_uuid();
    PERFORM setval(oid, 1, false) FROM pg_class WHERE relnamespace = space AND relkind = 'S';
    FOR part IN SELECT oid::regprocedure FROM pg_proc WHERE pronamespace = space AND proconfig IS NOT NULL LOOP
        EXECUTE format('ALTER FUNCTION %s SET search_path = %I', part, wanted);
    END LOOP;
    EXECUTE format('ALTER SCHEMA %I RENAME TO %I', used, wanted);
END $$;
CREATE FUNCTION model.written_tables(space oid) RETURNS SETOF text LANGUAGE sql AS $$
    SELECT relname FROM pg_class WHERE relnamespace = space AND CASE relkind WHEN 'r' THEN pg_relation_size(oid) > 0 END
$$
"""
_RELATIONS = "ARRAY(SELECT (relname, relnatts) FROM pg_class WHERE relnamespace = to_regnamespace(%s) ORDER BY relname)"
# Not if its test added or dropped a table, an index or a column, or left a connection that may still use it.
_RENEW_IF_FREE = f"""
SELECT model.renew(%s, %s) WHERE {_RELATIONS} = {_RELATIONS} AND NOT EXISTS (
    SELECT FROM pg_stat_activity WHERE backend_start BETWEEN to_timestamp(%s) AND to_timestamp(%s)
)"""
_RESTING = 2  # so many schemas wait their turn, while the server ends the connections that their tests have closed


class Schemas:
    def __init__(self, postgres, folder):
        self._postgres, self._folder = postgres, folder
        self._used = []  # the name of each, and when its test began and ended
        self._create("model")
        postgres.sql(_RENEW)

    @contextmanager
    def lend(self, name):
        """Within the block, the schema of this name has the tables of the journal and of history, as if just made."""
        if len(self._used) < _RESTING or not self._renew(name, *self._used.pop(0)):
            self._create(name)
        began = time.time()
        yield
        end_leases()  # which history would otherwise go on renewing until the process ends
        self._used.append((name, began, time.time()))

    def _renew(self, name, used, began, ended):
        return self._postgres.sql(_RENEW_IF_FREE, used, name, used, "model", began, ended)

    def _create(self, name):
        open_backend(self._folder, url := self._postgres.url(schema=name)).close()
        History(url).close()
