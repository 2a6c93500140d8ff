//! The tables.

/// Run at every opening. So a table that somebody has dropped comes back, and a new one needs no new format.
/// The last column of each is JSON, and those before it are there to search by. A column `job` has a job's number.
pub(super) const TABLES: &str = "
    -- `job` is null for an allocation that counts as a job of its own.
    CREATE TABLE IF NOT EXISTS allocations (
        id TEXT PRIMARY KEY, released_at INTEGER, job INTEGER, number INTEGER NOT NULL, owner TEXT NOT NULL, name TEXT,
        is_patch INTEGER NOT NULL, record TEXT NOT NULL
    ) STRICT;
    CREATE INDEX IF NOT EXISTS allocations_by_release ON allocations (released_at) WHERE released_at IS NOT NULL;
    CREATE INDEX IF NOT EXISTS allocations_by_owner ON allocations (owner, released_at) WHERE released_at IS NOT NULL;
    CREATE INDEX IF NOT EXISTS allocations_by_job ON allocations (job) WHERE job IS NOT NULL;
    CREATE INDEX IF NOT EXISTS allocations_by_number ON allocations (number) WHERE released_at IS NOT NULL AND job IS NULL;
    CREATE INDEX IF NOT EXISTS allocations_by_name ON allocations (name, number)
        WHERE released_at IS NOT NULL AND job IS NULL AND name IS NOT NULL;
    -- An array's first released record. All its released records are patches to that.
    CREATE TABLE IF NOT EXISTS bases (job INTEGER PRIMARY KEY, base TEXT NOT NULL) STRICT;
    CREATE TABLE IF NOT EXISTS jobs (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, ended_at INTEGER, owner TEXT, name TEXT, job TEXT NOT NULL
    ) STRICT;
    CREATE INDEX IF NOT EXISTS jobs_by_end ON jobs (ended_at);
    CREATE INDEX IF NOT EXISTS jobs_by_name ON jobs (name, number) WHERE name IS NOT NULL;
    CREATE TABLE IF NOT EXISTS members (
        job INTEGER, member_index INTEGER, member TEXT NOT NULL, PRIMARY KEY (job, member_index)
    ) STRICT, WITHOUT ROWID;
    -- Those that have been deleted, and whose members go by and by.
    CREATE TABLE IF NOT EXISTS deleted_jobs (job INTEGER PRIMARY KEY) STRICT;
    -- Under the id of a job, or of the allocation that it was launched into. `uid` is whom it runs as.
    CREATE TABLE IF NOT EXISTS launches (
        id TEXT PRIMARY KEY, job INTEGER, uid INTEGER NOT NULL, ended_at INTEGER, bytes INTEGER NOT NULL,
        has_environment INTEGER NOT NULL, launch TEXT NOT NULL
    ) STRICT;
    CREATE INDEX IF NOT EXISTS launches_by_job ON launches (job) WHERE job IS NOT NULL;
    CREATE INDEX IF NOT EXISTS launches_by_end ON launches (uid, has_environment, ended_at) WHERE ended_at IS NOT NULL;
    -- The variables and the staged files of each launch.
    CREATE TABLE IF NOT EXISTS environments (id TEXT PRIMARY KEY, environment TEXT NOT NULL) STRICT;
    CREATE TABLE IF NOT EXISTS checkpoint (id INTEGER PRIMARY KEY CHECK (id = 1), checkpoint TEXT NOT NULL) STRICT;
    CREATE TABLE IF NOT EXISTS node (id INTEGER PRIMARY KEY CHECK (id = 1), stock TEXT NOT NULL) STRICT;
    CREATE TABLE IF NOT EXISTS usage (
        ended INTEGER, id TEXT, began INTEGER NOT NULL, hold TEXT NOT NULL, PRIMARY KEY (ended, id)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS usage_by_hour (
        began INTEGER, kind TEXT, hold TEXT NOT NULL, PRIMARY KEY (began, kind)
    ) STRICT, WITHOUT ROWID;
    -- The last day of the usage, summed by steps of time. An unknown GPU or owner is empty.
    CREATE TABLE IF NOT EXISTS history (
        step INTEGER, began INTEGER, gpu TEXT, owner TEXT, gpu_seconds REAL NOT NULL, PRIMARY KEY (step, began, gpu, owner)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS past_use (owner TEXT PRIMARY KEY, gpu_seconds REAL NOT NULL, at INTEGER NOT NULL) STRICT;
    CREATE TABLE IF NOT EXISTS run_times (owner TEXT PRIMARY KEY, means TEXT NOT NULL) STRICT;
    CREATE TABLE IF NOT EXISTS damaged_rows (name TEXT NOT NULL, content TEXT NOT NULL) STRICT;
";

/// Sums that the writer keeps in memory. Triggers keep them exact, also when a transaction is rolled back.
pub(super) const TOTALS: &str = "
    CREATE TEMP TABLE released_counts (owner TEXT PRIMARY KEY, count INTEGER NOT NULL) WITHOUT ROWID;
    INSERT INTO released_counts SELECT owner, count(*) FROM allocations WHERE released_at IS NOT NULL GROUP BY owner;
    CREATE TEMP TRIGGER record_added AFTER INSERT ON allocations WHEN new.released_at IS NOT NULL BEGIN
        INSERT INTO released_counts VALUES (new.owner, 1) ON CONFLICT DO UPDATE SET count = count + 1;
    END;
    CREATE TEMP TRIGGER record_changed AFTER UPDATE ON allocations WHEN new.released_at IS NOT old.released_at BEGIN
        INSERT INTO released_counts VALUES (new.owner, (old.released_at IS NULL) - (new.released_at IS NULL))
        ON CONFLICT DO UPDATE SET count = count + excluded.count;
    END;
    CREATE TEMP TRIGGER record_deleted AFTER DELETE ON allocations WHEN old.released_at IS NOT NULL BEGIN
        UPDATE released_counts SET count = count - 1 WHERE owner = old.owner;
    END;

    CREATE TEMP TABLE launch_bytes (uid INTEGER PRIMARY KEY, total INTEGER NOT NULL, live INTEGER NOT NULL);
    INSERT INTO launch_bytes
        SELECT uid, total(bytes), total(iif(ended_at IS NULL, bytes, 0)) FROM launches GROUP BY uid;
    CREATE TEMP TRIGGER launch_added AFTER INSERT ON launches BEGIN
        INSERT INTO launch_bytes VALUES (new.uid, new.bytes, iif(new.ended_at IS NULL, new.bytes, 0))
        ON CONFLICT DO UPDATE SET total = total + excluded.total, live = live + excluded.live;
    END;
    CREATE TEMP TRIGGER launch_changed AFTER UPDATE ON launches BEGIN
        UPDATE launch_bytes SET total = total + new.bytes - old.bytes,
            live = live + iif(new.ended_at IS NULL, new.bytes, 0) - iif(old.ended_at IS NULL, old.bytes, 0)
        WHERE uid = new.uid;
    END;
    CREATE TEMP TRIGGER launch_deleted AFTER DELETE ON launches BEGIN
        UPDATE launch_bytes SET total = total - old.bytes, live = live - iif(old.ended_at IS NULL, old.bytes, 0)
        WHERE uid = old.uid;
    END;

    CREATE TEMP TABLE erasures AS SELECT 0 AS count;
    CREATE TEMP TRIGGER environment_deleted AFTER DELETE ON environments BEGIN
        UPDATE erasures SET count = count + 1;
    END;
";
