//! A fence on a scratch cgroup.
