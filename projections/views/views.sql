-- The public views, over the tables of tables.py. Times are UTC.

CREATE OR REPLACE VIEW events AS
SELECT task, n, type, time, actor, op, body, id, seq FROM stored.events;

CREATE OR REPLACE VIEW tasks AS
SELECT task, status, reason, prompt, answer, model, workspace, pool, owner, turns, input_tokens, output_tokens,
       n AS events, created_at, updated_at, forked_from, forked_at, cached_tokens, cache_write_tokens, reasoning_tokens, cost,
       needs_attention, parent, program, result, tree_cost
FROM stored.tasks;

-- An operation with an owner was inherited by a fork, and has a row under that owner too.
CREATE OR REPLACE VIEW operations AS
SELECT task, op, tool, state, attempts, effect, turn, args, receipt, reason, duplicates, undoes, undone_by, key,
       intended_at, changed_at, revokes, resolved_by, owner, parent, method, host, path, status, refs, cut_off, contained,
       name, child, partly, items, items_done
FROM stored.operations;

-- One row for each command, address and way. A connection with no host says that the command was not watched.
CREATE OR REPLACE VIEW reached AS
SELECT task, op, nullif(host, '') AS host, how, owner FROM stored.reached
UNION
SELECT task, parent, host, 'write', owner FROM stored.operations WHERE arrived;

CREATE OR REPLACE VIEW attempts AS
SELECT task, op, attempt, tool, outcome, reason, started_at, ended_at, epoch, worker, contract,
       (epoch_us(ended_at) - epoch_us(started_at)) / 1e6 AS seconds
FROM stored.attempts;

CREATE OR REPLACE VIEW evidence AS
SELECT task, op, number, tool, kind, actor, text, time FROM stored.evidence;

CREATE OR REPLACE VIEW duplicates AS
SELECT task, op, tool, duplicates + 1 AS effects, duplicates_seen >= duplicates AS acknowledged, resolved_by, attempts,
       args, receipt, key, changed_at
FROM stored.operations WHERE duplicates > 0 AND owner IS NULL;

-- One row for each request, with its answer. An answer may also come before anyone has asked.
CREATE OR REPLACE VIEW approvals AS
WITH steps AS (
    SELECT *, type = 'approval_requested' AS asks,
           row_number() OVER (PARTITION BY task, op ORDER BY n) - (NOT asks)::INT AS round
    FROM stored.rare_events WHERE type IN ('approval_requested', 'approval_granted', 'approval_denied')
), rounds AS (
    SELECT task, op, min(n) AS n, max(try_cast(body ->> '$.revision' AS BIGINT)) AS revision,
           max(body ->> '$.reason') AS reason, max(time) FILTER (asks) AS requested_at,
           max(type[10:]) FILTER (NOT asks) AS answer, max(actor) FILTER (NOT asks) AS decided_by,
           max(time) FILTER (NOT asks) AS decided_at, max(body ->> '$.note') AS note,
           max(try_cast(body ->> '$.expires' AS TIMESTAMP)) AS expires_at,
           round < max(round) OVER (PARTITION BY task, op) AS superseded
    FROM steps GROUP BY task, op, round
)
SELECT task, op, n, tool, args, rounds.reason, revision,
       coalesce(answer, CASE WHEN superseded THEN 'superseded' WHEN awaits_approval THEN 'pending' ELSE 'withdrawn' END)
           AS outcome,
       requested_at, decided_by, decided_at, (epoch_us(decided_at) - epoch_us(requested_at)) / 1e6 AS waited_seconds,
       note, expires_at
FROM rounds JOIN stored.operations USING (task, op);

-- Order by n and part. A rewound message is one that the model no longer remembers.
CREATE OR REPLACE VIEW messages AS
WITH rewinds AS (
    SELECT task, rewound_n, kept_turns::BIGINT[] AS kept_turns, kept_messages::BIGINT[] AS kept_messages,
           retold::VARCHAR[] AS retold
    FROM stored.tasks WHERE rewound_n IS NOT NULL
)
SELECT task, n, role, turn, op, text, time, part, inherited IS TRUE AS inherited,
       CASE WHEN rewound_n IS NULL OR n > rewound_n OR n = 1 OR inherited THEN false
            WHEN role = 'user' THEN NOT list_contains(kept_messages, n)
            ELSE NOT list_contains(kept_turns, turn) OR list_contains(retold, op) IS TRUE
       END AS rewound
FROM stored.messages LEFT JOIN rewinds USING (task);

-- One row for each answer of a model, also one that was rewound since, and none for those that a fork inherited.
CREATE OR REPLACE VIEW token_use AS
SELECT task, n, turn, purpose, model, input_tokens, output_tokens, time,
       cached_tokens, cache_write_tokens, reasoning_tokens, cost
FROM stored.token_use;

CREATE OR REPLACE VIEW snapshots AS
WITH pins AS (
    SELECT task, try_cast(body ->> '$.at' AS BIGINT) AS n,
           arg_max((body ->> '$.pinned') IS DISTINCT FROM 'false', rare_events.n) AS pinned
    FROM stored.rare_events WHERE type = 'snapshot_pinned' GROUP BY 1, 2
), expiries AS (
    SELECT DISTINCT task, unnest(try_cast(body -> '$.expired' AS BIGINT[])) AS n, true AS expired
    FROM stored.rare_events WHERE type = 'cleanup_started'
)
SELECT task, n, snapshot, op, cause, coalesce(pinned, cause = 'workspace_saved') AS pinned,
       coalesce(expired, false) AS expired, git_only, entries, bytes, added_bytes, time
FROM stored.snapshots LEFT JOIN pins USING (task, n) LEFT JOIN expiries USING (task, n);

-- Packs as last seen in the store; blobs before compression; events as stored in the stream.
CREATE OR REPLACE VIEW storage AS
WITH blobs AS (SELECT task, sum(size)::BIGINT AS blob_bytes FROM (SELECT DISTINCT * FROM stored.blobs) GROUP BY task),
     logs AS (SELECT task, sum(bytes)::BIGINT AS event_bytes FROM stored.events GROUP BY task)
SELECT task, kept_snapshots AS snapshots, pack_bytes, coalesce(blob_bytes, 0) AS blob_bytes, event_bytes
FROM stored.tasks LEFT JOIN blobs USING (task) LEFT JOIN logs USING (task);

CREATE OR REPLACE VIEW failed_checkpoints AS
SELECT task, n, time, body ->> '$.kind' AS kind, body ->> '$.reason' AS reason,
       (body ->> '$.blocking') IS NULL AS blocking
FROM stored.rare_events WHERE type = 'checkpoint_failed';

-- A task whose log cannot be read cannot record that, so its row comes from its state.
CREATE OR REPLACE VIEW recovery_phases AS
SELECT task, n, try_cast(body ->> '$.epoch' AS BIGINT) AS epoch, record ->> '$.phase' AS phase,
       try_cast(record ->> '$.seconds' AS DOUBLE) AS seconds, record ->> '$.failure' AS failure,
       record ->> '$.reason' AS reason, time
FROM (SELECT *, unnest(json_extract(body, '$.phases[*]')) AS record FROM stored.rare_events
      WHERE type IN ('recovery_finished', 'phases_recorded'))
UNION ALL
SELECT task, n, NULL, 'replay', NULL, unreadable, reason, updated_at FROM stored.tasks WHERE unreadable IS NOT NULL;

CREATE OR REPLACE VIEW shadow AS
SELECT task, count(*) FILTER (type = 'shadow_compared') AS comparisons,
       count(body ->> '$.error') AS failed_restores,
       count(*) FILTER (type = 'checkpoint_failed') AS failed_checkpoints,
       coalesce(sum(try_cast(body ->> '$.lost_by_snapshot' AS BIGINT)), 0) AS lost_by_snapshot,
       coalesce(sum(try_cast(body ->> '$.lost_by_git' AS BIGINT)), 0) AS lost_by_git,
       flatten(list(try_cast(body -> '$.lost_by_git_paths' AS VARCHAR[]))) AS lost_by_git_paths
FROM stored.rare_events WHERE type = 'shadow_compared' OR (type = 'checkpoint_failed' AND (body ->> '$.blocking') = 'false')
GROUP BY task;

-- One row, for all tasks.
CREATE OR REPLACE VIEW promotion AS
SELECT coalesce(sum(comparisons) > 0 AND sum(failed_restores + failed_checkpoints + lost_by_snapshot) = 0, false) AS safe,
       coalesce(sum(COLUMNS(* EXCLUDE (task, lost_by_git_paths))), 0)
FROM shadow;

-- A plain resume is no recovery, and nor is a rewind. The lease that gets the answer to a question ends the same one.
CREATE OR REPLACE VIEW recoveries AS
WITH steps AS (
    SELECT *, count(*) FILTER (type = 'lease_acquired') OVER (PARTITION BY task ORDER BY n) AS lease
    FROM stored.rare_events
    WHERE type LIKE 'lease_%' OR type IN ('workspace_recovered', 'workspace_questioned', 'recovery_finished',
                                          'phases_recorded', 'task_failed', 'task_rewound')
), leases AS (
    SELECT task, lease, min(n) AS n, min(time) AS time, arg_min(try_cast(body ->> '$.epoch' AS BIGINT), n) AS epoch,
           arg_min(body ->> '$.worker', n) AS worker, arg_min(body ->> '$.action', n) AS workspace,
           bool_or(type = 'workspace_questioned') AS has_asked,
           CASE WHEN bool_or(type = 'recovery_finished') THEN 'recovered'
                WHEN bool_or(type = 'task_failed') THEN 'failed'
                WHEN has_asked THEN 'asked'
                ELSE 'unfinished'
           END AS outcome,
           arg_min(try_cast(body ->> '$.seconds' AS DOUBLE), n) AS seconds,
           bool_or([kind FOR kind IN body ->> '$.phases[*].failure' IF kind <> 'needs_person'] <> []) AS has_failed_phase,
           bool_or(type = 'lease_released') AS was_released, bool_or(type = 'task_rewound') AS was_rewound
    FROM steps WHERE lease > 0 GROUP BY task, lease
), causes AS (
    SELECT *, NOT lag(was_released, 1, true) OVER by_task AS follows_crash,
           lag(was_rewound, 1, false) OVER by_task AS follows_rewind,
           lag(outcome, 1, '') OVER by_task = 'asked' AS follows_question
    FROM leases WINDOW by_task AS (PARTITION BY task ORDER BY lease)
), numbered AS (
    SELECT *, max(lease) FILTER (NOT follows_question) OVER (PARTITION BY task ORDER BY lease) AS first_lease FROM causes
)
SELECT task, min(n) AS n, min(epoch) AS epoch, arg_max(worker, n) AS worker, arg_max(workspace, n) AS workspace,
       arg_max(outcome, n) AS outcome, arg_max(seconds, n) AS seconds, min(time) AS time, max(epoch) AS last_epoch
FROM numbered WHERE first_lease > 1 GROUP BY task, first_lease
HAVING bool_or(follows_crash OR has_failed_phase OR has_asked
               OR (workspace NOT IN ('adopted', 'unchanged', 'kept') AND NOT follows_rewind));
