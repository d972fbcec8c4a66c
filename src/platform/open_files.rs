//! The process's limit on open files.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Each table whose index has spilled keeps 16 to 80 files open, and the usual soft limit is 1,024.
pub fn allow_most() {
    let limit = getrlimit(Resource::Nofile);
    // If this is refused, only a mirror that needs more fails, and it then says so.
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
}
