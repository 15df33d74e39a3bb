-- The public views, over the tables of tables.py. Times are UTC.

CREATE VIEW events AS
SELECT task, n, type, time, actor, op, body, id, seq FROM stored.events;

CREATE VIEW tasks AS
SELECT task, status, reason, prompt, answer, model, workspace, pool, owner, turns, input_tokens, output_tokens,
       n AS events, created_at, updated_at
FROM stored.tasks;

CREATE VIEW operations AS
SELECT task, op, tool, state, attempts, effect, turn, args, receipt, reason, duplicates, undoes, undone_by, key,
       intended_at, changed_at
FROM stored.operations;

CREATE VIEW attempts AS
SELECT task, op, attempt, tool, outcome, reason, started_at, ended_at, epoch, worker, contract FROM stored.attempts;

CREATE VIEW messages AS
SELECT task, n, 'user' AS role, NULL::BIGINT AS turn, NULL::VARCHAR AS op,
       coalesce(body ->> '$.prompt.value', body ->> '$.text.value') AS text, time
FROM events WHERE type IN ('task_submitted', 'message_sent')
UNION ALL
SELECT task, n, 'assistant', try_cast(body ->> '$.turn' AS BIGINT), NULL, body ->> '$.text.value', time
FROM events WHERE type = 'model_replied'
UNION ALL
SELECT task, n, 'tool', turn, op, told, time
FROM stored.operations
LEFT JOIN (
    SELECT task, op, max(n) AS n, max(time) AS time FROM events
    WHERE type IN ('operation_confirmed', 'operation_failed', 'operation_cancelled', 'operation_unknown',
                   'operation_resolved', 'approval_denied')
    GROUP BY ALL
) USING (task, op)
WHERE told IS NOT NULL AND turn IS NOT NULL;

CREATE VIEW snapshots AS
SELECT task, n, body ->> '$.snapshot.id' AS snapshot, op, type AS cause, type = 'workspace_saved' AS pinned,
       try_cast(body ->> '$.snapshot.entries' AS BIGINT) AS entries,
       try_cast(body ->> '$.snapshot.size' AS BIGINT) AS bytes,
       coalesce(try_cast(body ->> '$.snapshot.added_bytes' AS BIGINT), 0) AS added_bytes, time
FROM events WHERE (body ->> '$.snapshot.id') IS NOT NULL;

-- One row for each lease after a task's first.
CREATE VIEW recoveries AS
WITH steps AS (
    SELECT *, count(*) FILTER (type = 'lease_acquired') OVER (PARTITION BY task ORDER BY n) AS lease
    FROM events
    WHERE type IN ('lease_acquired', 'workspace_recovered', 'workspace_questioned', 'recovery_finished', 'task_failed')
)
SELECT task, min(n) AS n, arg_min(try_cast(body ->> '$.epoch' AS BIGINT), n) AS epoch, arg_min(body ->> '$.worker', n) AS worker,
       arg_min(body ->> '$.action', n) AS workspace,
       CASE arg_min(type, n) FILTER (type NOT IN ('lease_acquired', 'workspace_recovered'))
           WHEN 'recovery_finished' THEN 'recovered'
           WHEN 'workspace_questioned' THEN 'asked'
           WHEN 'task_failed' THEN 'failed'
           ELSE 'unfinished'
       END AS outcome,
       arg_min(try_cast(body ->> '$.seconds' AS DOUBLE), n) AS seconds, min(time) AS time
FROM steps WHERE lease > 1 GROUP BY task, lease;
