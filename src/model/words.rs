//! Amounts as people write them.

use std::time::Duration;

use jiff::Timestamp;

/// As in `2d`, `1h 30m` or `45s`.
pub(crate) fn duration(span: Duration) -> String {
    let all = span.as_secs();
    let parts = [(all / 86_400, 'd'), (all / 3600 % 24, 'h'), (all / 60 % 60, 'm'), (all % 60, 's')];
    let parts: Vec<String> =
        parts.iter().filter(|(count, _)| *count > 0).map(|(count, unit)| format!("{count}{unit}")).collect();
    if parts.is_empty() { "0s".into() } else { parts.join(" ") }
}

pub(crate) fn gpus(count: usize) -> String {
    if count == 1 { "1 GPU".into() } else { format!("{count} GPUs") }
}

pub(crate) fn cpus(count: f64) -> String {
    if count == 1.0 { "1 CPU".into() } else { format!("{count} CPUs") }
}

/// Whether a terminal takes this for a command, or reorders the text around it.
pub(crate) fn controls_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text with its control characters, and those that reorder it, spelled out.
pub(crate) fn for_terminal(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if controls_terminal(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// As in `300 MiB`, `1.5 GiB` or `80 GiB`.
pub(crate) fn size(mib: u64) -> String {
    match mib {
        ..1024 => format!("{mib} MiB"),
        1024..10_240 => format!("{} GiB", (mib as f64 / 102.4).round() / 10.0),
        _ => format!("{:.0} GiB", mib as f64 / 1024.0),
    }
}

/// Two sizes that differ, in MiB if they would look the same when rounded.
pub(crate) fn sizes_apart(one: u64, other: u64) -> [String; 2] {
    [one, other].map(|mib| if size(one) == size(other) { format!("{mib} MiB") } else { size(mib) })
}

/// As in `2026-03-09 07:00:00 UTC`.
pub(crate) fn time(moment: Timestamp) -> String {
    moment.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// serde's complaint about a value, with words in place of the Rust type that it expected.
pub(crate) fn without_rust_types(complaint: &str) -> String {
    let Some((found, expected)) = complaint.rsplit_once(", expected ") else { return complaint.into() };
    // serde_json adds where it was.
    let (name, place) = expected.split_at(expected.find(" at line ").unwrap_or(expected.len()));
    let plain = match name {
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" => "a whole number from 0 to 4294967295",
        "u64" | "usize" => "a whole number, 0 or more",
        "i32" | "i64" => "a whole number",
        "f64" => "a number",
        "a boolean" => "true or false",
        "a sequence" => "a list in [ ]",
        _ if name.starts_with("a nonzero ") => "a whole number above 0",
        _ if name.starts_with("struct ") || name == "a map" => "a table of names and values",
        _ => name,
    };
    format!("{found}, expected {plain}{place}")
}
