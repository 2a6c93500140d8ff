//! Reading a trace, also as a spreadsheet saves it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

/// A century, so that Unix times will do.
const MAX_SECONDS: f64 = 3_155_760_000.0;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Job {
    pub line: u64,
    pub submit: Duration,
    pub user: String,
    pub gpus: u32,
    pub run: Duration,
    pub limit_seconds: Option<u64>,
}

pub(crate) fn read(bytes: &[u8]) -> Result<Vec<Job>> {
    let text = decode(bytes);
    // Excel can put the separator into a line of its own.
    let is_data = |line: &&str| !line.trim().is_empty() && !line.to_ascii_lowercase().starts_with("sep=");
    let first = text.lines().find(is_data).context("it is empty")?;
    let separator =
        *[b',', b';', b'\t'].iter().max_by_key(|sign| first.matches(**sign as char).count()).unwrap_or(&b',');
    let mut reader = ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text.as_bytes());
    let is_filled =
        |row: &StringRecord| row.iter().any(|cell| !cell.is_empty()) && is_data(&&row[0]) | row[0].is_empty();
    let mut rows = reader.records().filter(|row| row.as_ref().map_or(true, is_filled));
    let header = rows.next().context("it is empty")??;
    let column = |name: &'static str| {
        let found = header.iter().position(|title| title.eq_ignore_ascii_case(name));
        found.map(|place| (name, place)).with_context(|| format!("its first line names no column {name}"))
    };
    let [submit, user, gpus, run, limit] =
        [column("submit_seconds")?, column("user")?, column("gpus")?, column("run_seconds")?, column("limit_seconds")?];
    let job = |row: &StringRecord, line: u64| {
        let cell = |(_, place): (&str, usize)| row.get(place).unwrap_or_default();
        let number = |column: (&str, usize)| {
            ensure!(
                !may_be_thousands(cell(column), separator),
                "{} is {:?}, which may be thousands or a fraction; write it as a whole number, in digits only",
                column.0,
                cell(column)
            );
            // Where the separator is no comma, that is the decimal sign.
            let text = if separator == b',' { cell(column).to_owned() } else { cell(column).replace(',', ".") };
            let found = text.parse::<f64>().ok().filter(|number| (0.0..=MAX_SECONDS).contains(number));
            found.with_context(|| {
                format!("{} is {:?}, and must be a number from 0 to {MAX_SECONDS}", column.0, cell(column))
            })
        };
        ensure!(number(gpus)?.fract() == 0.0, "gpus is {:?}, and must be a whole number", cell(gpus));
        ensure!(!cell(user).is_empty(), "user is empty");
        let limit_seconds = if cell(limit).is_empty() { None } else { Some(number(limit)?.ceil() as u64) };
        Ok(Job {
            line,
            submit: Duration::from_secs_f64(number(submit)?),
            user: cell(user).to_owned(),
            gpus: number(gpus)? as u32,
            run: Duration::from_secs_f64(number(run)?),
            // Slurm writes 0 for no limit.
            limit_seconds: limit_seconds.filter(|seconds| *seconds > 0),
        })
    };
    rows.map(|row| {
        let row = row?;
        let line = row.position().map_or(0, csv::Position::line);
        job(&row, line).with_context(|| format!("line {line}"))
    })
    .collect()
}

/// Spreadsheets that separate by semicolons write 1200 as `1.200`, and others can write `1,200`.
fn may_be_thousands(number: &str, separator: u8) -> bool {
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    number.split_once(if separator == b';' { '.' } else { ',' }).is_some_and(|(before, after)| {
        matches!(before.parse(), Ok(1..=999_u32)) && after.len() == 3 && is_digits(after)
    })
}

/// With plain line ends. Bytes that are not text can only be in a name, or in a column that is ignored.
fn decode(bytes: &[u8]) -> String {
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}
