//! The agent's log, down to its last line.

use anyhow::Result;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// The journal gets each line with its priority; a terminal gets it with the time.
pub(super) fn start() -> Result<()> {
    let logs = tracing_subscriber::registry().with(Targets::new().with_target("gpufence", LevelFilter::INFO));
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    if std::env::var_os("JOURNAL_STREAM").is_some() {
        logs.with(lines.event_format(JournalLine)).try_init()?;
    } else {
        logs.with(lines).try_init()?;
    }
    Ok(())
}

/// `<3>text`, which is how systemd reads a priority from standard error. The journal's own protocol
/// would put the fields where `journalctl` does not show them.
struct JournalLine;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for JournalLine {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        let priority = match *event.metadata().level() {
            Level::ERROR => 3,
            Level::WARN => 4,
            _ => 6,
        };
        write!(line, "<{priority}>")?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

/// A thread that died halfway leaves state that only recovery can be trusted with.
pub(super) fn abort_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        std::process::abort();
    }));
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    #[test]
    fn a_panic_on_any_thread_is_logged_and_ends_the_process() {
        if std::env::var_os("GPUFENCE_TEST_PANIC").is_some() {
            super::start().unwrap();
            super::abort_on_panic();
            return drop(std::thread::spawn(|| panic!("halfway")).join());
        }
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        again.args(["--exact", std::thread::current().name().unwrap()]).current_dir(std::env::temp_dir());
        let output = again.env("GPUFENCE_TEST_PANIC", "1").output().unwrap();
        assert_eq!(output.status.signal(), Some(libc::SIGABRT));
        assert!(String::from_utf8_lossy(&output.stderr).contains("halfway"));
    }
}
