"""Every bound on size or number, in one place. docs/reference/limits.md lists them for users."""

KIB = 1024
MIB = 1024 * KIB

# NATS drops the connection past max_payload (1 MiB), and counts headers towards it.
EVENT_BYTES = 900 * KIB
MESSAGE_BYTES = 512 * KIB
SETUP_BYTES = 128 * KIB
LIVE_CHARS = 16_000
NOTE_CHARS = 4000
CALL_NAME_CHARS = 512

# A larger value goes to the task's store, and the event keeps an excerpt.
INLINE_BYTES = 32 * KIB
EXCERPT_BYTES = 16 * KIB
VALUE_BYTES = 256 * MIB
# Larger arguments are run whole, but the model is reminded of them by an excerpt.
ECHOED_ARGUMENT_BYTES = 256 * KIB
NESTING_LEVELS = 64

IMAGES_PER_RESULT = 8
# What a tool may give. A small file can decode to gigabytes, hence the second.
IMAGE_SOURCE_BYTES = 64 * MIB
IMAGE_SOURCE_PIXELS = 64_000_000
# What is kept, and sent to a model.
IMAGE_SIDE_PIXELS = 1568
IMAGE_BYTES = 2 * MIB

CALLS_PER_REPLY = 128
TOOLS_PER_TASK = 256
MCP_SESSIONS = 64
MCP_REQUEST_BYTES = 4 * 1024 * 1024
CALLS_AT_ONCE = 8
# What `map` may raise that to.
MOST_CALLS_AT_ONCE = 64
RECEIPTS_PER_LOOKUP = 10
BATCH_ITEMS = 1000
# How many older entries that match a call are remembered with its claim.
LOOK_ALIKES = 2000
LISTED_PATHS = 50
LISTED_ITEMS = 10
"""In text, of a map's items, a task's children and their questions."""
REPORTED_PATHS = 1000
# How much of a task's large values a report searches for the masks of secrets.
REPORT_SEARCH_BYTES = 64 * MIB
JOBS_PER_TASK = 32
UNREAD_MESSAGES = 10_000
# Below one root task.
CHILD_LEVELS = 4
CHILDREN_PER_TREE = 1000
# How often in a row a program's worker may die with nothing new recorded: before it runs apart from others like it,
# and before it is parked.
DEATHS_TO_SUSPECT = 2
DEATHS_TO_PARK = 5

SCHEDULES = 500
NOTIFY_URLS = 32
REMINDERS = 10
NOTIFIED_ARGUMENT_BYTES = 16 * 1024
NOTIFIED_TEXT_CHARS = 4000
CRON_CHARS = 256
MISSED_TIMES_COUNTED = 100_000

# For Git reconstruction: the local commits, and the files that a patch covers.
GIT_BYTES = 16 * MIB
# What one clean-up may name in its event. The next takes the rest.
PRUNED_AT_ONCE = 100
CLEANUP_OBJECTS = 4000
CLEANUP_SNAPSHOTS = 40_000

BUNDLE_RECORDS = 500_000
BUNDLE_EVENT_BYTES = 512 * MIB
BUNDLE_LINE_BYTES = 2 * MIB
BUNDLE_TASKS = 10_000
BUNDLE_LINES = 2_000_000

REHEARSAL_ACTIONS = 64
REHEARSAL_WAIT_SECONDS = 3600

SQL_SECONDS = 60
SQL_RESULT_BYTES = 64 * MIB
SQL_MEMORY_BYTES = 1024 * MIB
# For how long a segment that a merge replaced stays, for other programs that read it.
SQL_SEGMENT_GRACE_SECONDS = 3600

# What one page of the console holds.
CONSOLE_ROWS = 100
CONSOLE_TURNS = 30
CONSOLE_FILES = 20
CONSOLE_PATCH_LINES = 400
CONSOLE_TEXT_CHARS = 8000

# How far the clocks of a pool's hosts may be apart, for a contract's times to hold. No lease depends on it.
CLOCK_SKEW_SECONDS = 1.0
BURST_SECONDS = 5.0
SHORTEST_SECRET_CHARS = 8
