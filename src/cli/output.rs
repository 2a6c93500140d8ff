//! Writing to the terminal. Other people's text never reaches it raw.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::iter;
use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use comfy_table::{ColumnConstraint, Table, Width, presets};
use serde::Serialize;

use super::times;
use crate::client;
use crate::model::words;

const COLUMN_GAP: u16 = 2;
const ROWS_AT_A_TIME: usize = 1000;

pub(super) const GOOD: Style = AnsiColor::Green.on_default();
pub(super) const NOTABLE: Style = AnsiColor::Yellow.on_default();
pub(super) const BAD: Style = AnsiColor::Red.on_default();

/// Whether standard output is a terminal whose user wants colour.
pub(super) fn has_colour() -> bool {
    io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// An error, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[error("{error:#}")]
struct Hinted {
    error: anyhow::Error,
    hint: String,
}

pub(super) fn hint(error: impl Into<anyhow::Error>, hint: impl Into<String>) -> anyhow::Error {
    Hinted { error: error.into(), hint: hint.into() }.into()
}

pub(super) fn hint_of(error: &anyhow::Error) -> Option<String> {
    error.downcast_ref::<Hinted>().map(|hinted| hinted.hint.clone())
}

/// Says what failed, and gives the exit status.
pub(super) fn report(error: &anyhow::Error, status: u8) -> ExitCode {
    // Whoever was reading has seen enough.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::from(128 + libc::SIGPIPE as u8);
    }
    note(times::localised(&format!("error: {error:#}")));
    if let Some(hint) = hint_of(error) {
        note(format_args!("hint: {hint}"));
    }
    ExitCode::from(status)
}

/// Text with its control characters, and those that reorder it, spelled out.
pub(super) fn safe(text: impl Display) -> String {
    words::for_terminal(&text.to_string())
}

/// A local user's bare name, or `client:NAME`.
pub(super) fn owner(owner: &str) -> &str {
    owner.strip_prefix("user:").unwrap_or(owner)
}

/// One line on standard output.
pub(super) fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", safe(text))?)
}

/// One line on standard error.
pub(super) fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", safe(text));
}

pub(super) fn json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", safe_json(&serde_json::to_string_pretty(value)?))?)
}

/// The same on one line.
pub(super) fn json_line(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", safe_json(&serde_json::to_string(value)?))?)
}

/// JSON of the same value that cannot control a terminal. serde_json escapes only the characters below a space, and
/// outside strings it writes nothing but printable ASCII and line breaks.
fn safe_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if c != '\n' && words::controls_terminal(c) {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// `{"KEY": [ITEMS]}`, written as the items come. After an error it is left unfinished, so that nobody takes it for whole.
pub(super) fn json_list(key: &str, items: impl Iterator<Item = Result<impl Serialize, client::Error>>) -> Result<()> {
    let (mut out, mut is_empty) = (BufWriter::new(io::stdout()), true);
    let opening = format!("{{\n  \"{key}\": [");
    for item in items {
        let text = safe_json(&serde_json::to_string_pretty(&item?)?).replace('\n', "\n    ");
        write!(out, "{}\n    {text}", if is_empty { &opening } else { "," })?;
        is_empty = false;
    }
    writeln!(out, "{}]\n}}", if is_empty { &opening } else { "\n  " })?;
    Ok(out.flush()?)
}

pub(super) fn table<'a>(
    header: impl IntoIterator<Item = &'a str>,
    rows: impl IntoIterator<Item = impl Into<Vec<String>>>,
) -> Result<()> {
    let header = Vec::from_iter(header.into_iter().map(String::from));
    let mut widths = vec![0; header.len()];
    write_rows(iter::once(header).chain(rows.into_iter().map(Into::into)), &mut widths)
}

/// A table that is written as its rows come, so a column may widen on the way.
pub(super) fn long_table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = Result<[String; N]>>,
) -> Result<()> {
    let (mut rows, mut widths) = (iter::once(Ok(header.map(String::from))).chain(rows).peekable(), [0; N]);
    while rows.peek().is_some() {
        write_rows(rows.by_ref().take(ROWS_AT_A_TIME).collect::<Result<Vec<_>>>()?, &mut widths)?;
    }
    Ok(())
}

/// Each column has at least its width in `widths`, which is then raised to what it took.
fn write_rows(rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>, widths: &mut [u16]) -> Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows.into_iter().map(|row| row.into_iter().map(safe)));
    let needed = table.column_max_content_widths();
    for ((column, width), needed) in table.column_iter_mut().zip(widths).zip(needed) {
        *width = needed.max(*width);
        let with_gap = Width::Fixed(width.saturating_add(COLUMN_GAP));
        column.set_padding((0, COLUMN_GAP)).set_constraint(ColumnConstraint::LowerBoundary(with_gap));
    }
    Ok(writeln!(io::stdout(), "{}", table.trim_fmt())?)
}

/// It is written as the rows come.
pub(super) fn csv<'a>(
    header: impl IntoIterator<Item = &'a str>,
    rows: impl Iterator<Item = Result<impl IntoIterator<Item = String>, client::Error>>,
) -> Result<()> {
    // `report` knows a closed pipe only as an `io::Error`.
    let as_io = |error: csv::Error| match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        _ => unreachable!("all rows have the same length"),
    };
    let mut table = csv::Writer::from_writer(io::stdout());
    table.write_record(header).map_err(as_io)?;
    for row in rows {
        table.write_record(row?).map_err(as_io)?;
    }
    Ok(table.flush()?)
}

/// A spreadsheet takes a cell that starts with one of these for a formula. Where it splits at semicolons, a cell can
/// start after one of those too.
pub(super) fn as_cell_text(text: &str) -> String {
    let guard = |part: &str| {
        if part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']) {
            format!("'{part}")
        } else {
            part.to_owned()
        }
    };
    safe(text).split(';').map(guard).collect::<Vec<_>>().join(";")
}

/// A duration in six columns at most.
pub(super) fn span(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..60 => format!("{seconds}s"),
        60..3600 => format!("{}m", seconds / 60),
        3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        86_400..8_640_000 => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
        _ => format!("{}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_its_value_and_has_nothing_that_controls_a_terminal() {
        let every_character: String = (char::MIN..=char::MAX).collect();
        let value = serde_json::json!({"\\\u{9b}\u{202e}": [every_character]});
        let text = safe_json(&serde_json::to_string_pretty(&value).unwrap());
        assert!(text.starts_with("{\n  \"\\\\\\u009b\\u202e\": [\n"));
        assert_eq!(text.chars().find(|c| *c != '\n' && words::controls_terminal(*c)), None);
        assert!(serde_json::from_str::<serde_json::Value>(&text).unwrap() == value);
    }
}
