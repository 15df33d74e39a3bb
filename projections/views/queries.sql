-- The queries that `deadreckon sql NAME` runs. Each begins with a line "-- name: what it answers".

-- attention: Which tasks need a person, will not go on by themselves, failed, or ended with doubts?
SELECT task, status, reason, updated_at, parent FROM tasks
WHERE needs_attention ORDER BY updated_at, task;

-- unknowns: What may or may not have happened, and what was learnt last?
SELECT task, op, tool, args, changed_at AS since, arg_max(text, number) AS last_evidence
FROM operations LEFT JOIN evidence USING (task, op, tool)
WHERE state = 'unknown' AND NOT cut_off AND owner IS NULL GROUP BY ALL ORDER BY since, task, op;

-- outside-actions: What was done outside, or may have been, and was it undone? The latest 1,000.
SELECT changed_at AS time, task, op, tool, if(partly AND state NOT IN ('unknown', 'attempted'), 'partly', state) AS state,
       args, receipt, undoes, undone_by FROM operations
WHERE effect = 'external' AND (state IN ('confirmed', 'unknown', 'attempted') OR partly) AND NOT contained AND owner IS NULL
ORDER BY time DESC, task, op LIMIT 1000;

-- hosts: Which hosts did commands read from, write to or connect to?
SELECT host, how, count(*) AS commands, count(DISTINCT task) AS tasks FROM reached
WHERE owner IS NULL GROUP BY ALL ORDER BY host, how;

-- duplicates: What took effect more than once?
SELECT task, op, tool, effects, acknowledged, args FROM duplicates ORDER BY acknowledged, task, op;

-- pending-approvals: What waits for an approval, and since when?
SELECT task, op, tool, args, reason, requested_at FROM approvals WHERE outcome = 'pending' ORDER BY requested_at, task, op;

-- approvers: Who granted and denied how much, and how quickly?
SELECT decided_by, count(*) FILTER (outcome = 'granted') AS granted, count(*) FILTER (outcome = 'denied') AS denied,
       round(median(waited_seconds), 1) AS median_wait_seconds
FROM approvals WHERE decided_by IS NOT NULL GROUP BY ALL ORDER BY decided_by;

-- resolved-by-people: Which verdicts rest on a person's word?
SELECT time, task, op, tool, actor, text FROM evidence WHERE kind = 'person' ORDER BY time, task, op;

-- tool-reliability: Which tools lose their outcome, or are refused?
SELECT tool, count(*) AS attempts, count(*) FILTER (outcome = 'succeeded') AS succeeded,
       count(*) FILTER (outcome = 'refused') AS refused, count(*) FILTER (outcome IN ('lost', 'absent')) AS lost,
       count(*) FILTER (attempt > 1) AS retries
FROM attempts GROUP BY ALL ORDER BY lost DESC, refused DESC, tool;

-- slow-tools: Where does the time in tools go?
SELECT tool, count(*) AS attempts, round(median(seconds), 3) AS median_seconds,
       round(quantile_cont(seconds, 0.95), 3) AS p95_seconds, round(sum(seconds), 3) AS total_seconds
FROM attempts WHERE seconds IS NOT NULL GROUP BY ALL ORDER BY total_seconds DESC, tool;

-- tokens-by-day: How many tokens did each model take each day, and what did they cost?
SELECT time::DATE AS day, model, count(*) AS requests, sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens,
       sum(cached_tokens) AS cached_tokens, sum(reasoning_tokens) AS reasoning_tokens, round(sum(cost), 6) AS cost
FROM token_use GROUP BY ALL ORDER BY day DESC, model;

-- costly-tasks: Which 20 tasks cost the most, with those below them, or else took the most tokens?
SELECT task, model, turns, input_tokens, output_tokens, cost, tree_cost, parent FROM tasks
ORDER BY tree_cost DESC NULLS LAST, input_tokens + output_tokens DESC, task LIMIT 20;

-- recoveries: How did recoveries end, what became of the workspace, and how long did they take?
SELECT outcome, workspace, count(*) AS recoveries, round(median(seconds), 3) AS median_seconds,
       round(max(seconds), 3) AS longest_seconds
FROM recoveries GROUP BY ALL ORDER BY recoveries DESC, outcome, workspace;

-- failures-by-phase: In which phase do checkpoints and recoveries fail, and why?
SELECT phase, failure, count(*) AS times, count(DISTINCT task) AS tasks, arg_max(reason, (time, task, n)) AS last_reason
FROM (SELECT task, n, time, phase, failure, reason FROM recovery_phases WHERE failure IS NOT NULL
      UNION ALL SELECT task, n, time, 'snapshot', kind, reason FROM failed_checkpoints)
GROUP BY ALL ORDER BY times DESC, phase, failure;

-- largest-tasks: Which 20 tasks take the most room?
SELECT *, pack_bytes + blob_bytes + event_bytes AS total_bytes FROM storage ORDER BY total_bytes DESC, task LIMIT 20;
