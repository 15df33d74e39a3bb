-- The public views, over the tables of tables.py. Times are UTC.

CREATE VIEW events AS
SELECT task, n, type, time, actor, op, body, id, seq FROM stored.events;

CREATE VIEW tasks AS
SELECT task, status, reason, prompt, answer, model, workspace, pool, owner, turns, input_tokens, output_tokens,
       n AS events, created_at, updated_at
FROM stored.tasks;

CREATE VIEW operations AS
SELECT task, op, tool, state, attempts, effect, turn, args, receipt, reason, duplicates, undoes, undone_by, key,
       intended_at, changed_at, revokes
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
WITH pins AS (
    SELECT task, try_cast(body ->> '$.at' AS BIGINT) AS n,
           arg_max((body ->> '$.pinned') IS DISTINCT FROM 'false', events.n) AS pinned
    FROM events WHERE type = 'snapshot_pinned' GROUP BY 1, 2
), expiries AS (
    SELECT DISTINCT task, unnest(try_cast(body -> '$.expired' AS BIGINT[])) AS n, true AS expired
    FROM events WHERE type = 'cleanup_started'
), commits AS (
    SELECT task, n, op, type, time, body -> '$.snapshot' AS pointer, body ->> '$.snapshot.id' AS snapshot
    FROM events WHERE (body ->> '$.snapshot.id') IS NOT NULL
    QUALIFY type = 'workspace_saved'
        OR snapshot IS DISTINCT FROM lag(snapshot) OVER (PARTITION BY task, type = 'workspace_saved' ORDER BY n)
)
SELECT task, n, snapshot, op, type AS cause, coalesce(pinned, type = 'workspace_saved') AS pinned,
       coalesce(expired, false) AS expired, (pointer ->> '$.git_only') IS NOT NULL AS git_only,
       try_cast(pointer ->> '$.entries' AS BIGINT) AS entries, try_cast(pointer ->> '$.size' AS BIGINT) AS bytes,
       coalesce(try_cast(pointer ->> '$.added_bytes' AS BIGINT), 0) AS added_bytes, time
FROM commits LEFT JOIN pins USING (task, n) LEFT JOIN expiries USING (task, n);

-- Packs as last seen in the store; blobs before compression; events as stored in the stream.
CREATE VIEW storage AS
WITH blobs AS (
    SELECT task, sum(regexp_extract(blob, '\d+$')::BIGINT) AS blob_bytes
    FROM (SELECT DISTINCT task, unnest(regexp_extract_all(body, '"blob":\{"id":"[0-9a-f]{64}","size":\d{1,12}')) AS blob
          FROM events)
    GROUP BY task
), logs AS (SELECT task, sum(bytes) AS event_bytes FROM stored.events GROUP BY task)
SELECT task, kept_snapshots AS snapshots, pack_bytes, coalesce(blob_bytes, 0) AS blob_bytes, event_bytes
FROM stored.tasks LEFT JOIN blobs USING (task) LEFT JOIN logs USING (task);

CREATE VIEW failed_checkpoints AS
SELECT task, n, time, body ->> '$.kind' AS kind, body ->> '$.reason' AS reason,
       (body ->> '$.blocking') IS NULL AS blocking
FROM events WHERE type = 'checkpoint_failed';

-- A task whose log cannot be read cannot record that, so its row comes from its state.
CREATE VIEW recovery_phases AS
SELECT task, n, try_cast(body ->> '$.epoch' AS BIGINT) AS epoch, record ->> '$.phase' AS phase,
       try_cast(record ->> '$.seconds' AS DOUBLE) AS seconds, record ->> '$.failure' AS failure,
       record ->> '$.reason' AS reason, time
FROM (SELECT *, unnest(json_extract(body, '$.phases[*]')) AS record FROM events
      WHERE type IN ('recovery_finished', 'phases_recorded'))
UNION ALL
SELECT task, n, NULL, 'replay', NULL, unreadable, reason, updated_at FROM stored.tasks WHERE unreadable IS NOT NULL;

CREATE VIEW shadow AS
SELECT task, count(*) FILTER (type = 'shadow_compared') AS comparisons,
       count(body ->> '$.error') AS failed_restores,
       count(*) FILTER (type = 'checkpoint_failed') AS failed_checkpoints,
       coalesce(sum(try_cast(body ->> '$.lost_by_snapshot' AS BIGINT)), 0) AS lost_by_snapshot,
       coalesce(sum(try_cast(body ->> '$.lost_by_git' AS BIGINT)), 0) AS lost_by_git,
       flatten(list(try_cast(body -> '$.lost_by_git_paths' AS VARCHAR[]))) AS lost_by_git_paths
FROM events WHERE type = 'shadow_compared' OR (type = 'checkpoint_failed' AND (body ->> '$.blocking') = 'false')
GROUP BY task;

-- One row, for all tasks.
CREATE VIEW promotion AS
SELECT coalesce(sum(comparisons) > 0 AND sum(failed_restores + failed_checkpoints + lost_by_snapshot) = 0, false) AS safe,
       coalesce(sum(COLUMNS(* EXCLUDE (task, lost_by_git_paths))), 0)
FROM shadow;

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
