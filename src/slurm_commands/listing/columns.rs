//! The formats of `squeue` and `sinfo`: `-o '%.8i %j'` and `-O jobid:.8,name`.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::model::words::for_terminal;
use crate::slurm_commands::options::Options;
use crate::slurm_commands::values;

const DEFAULT_WIDTH: usize = 20;
const MAX_WIDTH: usize = 10_000;

/// Its letters for `-o`, its names for `-O`, its heading, and its value.
pub(super) type Field<T> = (&'static str, &'static str, &'static str, fn(&T) -> String);

struct Column<T: 'static> {
    field: &'static Field<T>,
    /// With 0, a value is neither padded nor cut.
    width: usize,
    is_right_aligned: bool,
    suffix: String,
}

pub(super) struct Format<T: 'static> {
    prefix: String,
    columns: Vec<Column<T>>,
}

/// Reads `[.][WIDTH]`, and gives the rest too.
fn alignment(text: &str) -> Result<(bool, usize, &str)> {
    let rest = text.strip_prefix('.').unwrap_or(text);
    let (digits, rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    let width = if digits.is_empty() { 0 } else { digits.parse().unwrap_or(usize::MAX) };
    ensure!(width <= MAX_WIDTH, "a field may be {MAX_WIDTH} wide at most");
    Ok((text.starts_with('.'), width, rest))
}

pub(super) fn with_letter<T>(fields: &'static [Field<T>], letter: char) -> Result<&'static Field<T>> {
    fields.iter().find(|field| field.0.contains(letter)).with_context(|| format!("there is no field %{letter} here"))
}

impl<T> Format<T> {
    /// `default` is for `-o`. A format from a variable yields to the options that choose another, in `chosen_by`.
    pub(super) fn read(
        options: &Options,
        fields: &'static [Field<T>],
        default: &str,
        chosen_by: &[&str],
    ) -> Result<Self> {
        let is_chosen = chosen_by.iter().any(|name| options.has(name));
        match options.last_of(&["format", "Format"]).filter(|given| !(is_chosen && given.is_from_variable())) {
            Some(given) if given.name == "Format" => given.parse(|text| Self::with_names(text, fields)),
            Some(given) => given.parse(|text| Self::with_letters(text, fields)),
            None => Self::with_letters(default, fields),
        }
    }

    fn with_letters(text: &str, fields: &'static [Field<T>]) -> Result<Self> {
        if text == "%all" {
            let letters = ('a'..='z').chain('A'..='Z').filter(|letter| with_letter(fields, *letter).is_ok());
            let letters = letters.map(|letter| format!("%{letter}"));
            return Self::with_letters(&Vec::from_iter(letters).join("|"), fields);
        }
        let mut parts = text.split('%');
        let prefix = parts.next().unwrap_or_default().to_owned();
        let column = |part: &str| {
            let (is_right_aligned, width, rest) = alignment(part.trim_start_matches(['#', '-']))?;
            let mut letters = rest.chars();
            let field = with_letter(fields, letters.next().context("a % has no letter after it")?)?;
            Ok(Column { field, width, is_right_aligned, suffix: letters.as_str().to_owned() })
        };
        Ok(Self { prefix, columns: parts.filter(|part| !part.is_empty()).map(column).collect::<Result<_>>()? })
    }

    fn with_names(text: &str, fields: &'static [Field<T>]) -> Result<Self> {
        if text.eq_ignore_ascii_case("all") {
            return Self::with_letters("%all", fields);
        }
        let column = |part: &str| {
            let (name, (is_right_aligned, width, suffix)) = match part.split_once(':') {
                Some((name, rest)) => (name, alignment(rest)?),
                None => (part, (false, DEFAULT_WIDTH, "")),
            };
            let field = fields.iter().find(|field| field.1.split(' ').any(|it| it.eq_ignore_ascii_case(name.trim())));
            let field = field.with_context(|| format!("there is no field {name:.40} here"))?;
            Ok(Column { field, width, is_right_aligned, suffix: suffix.to_owned() })
        };
        let parts = text.split(',').filter(|part| !part.is_empty());
        Ok(Self { prefix: String::new(), columns: parts.map(column).collect::<Result<_>>()? })
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = &'static Field<T>> {
        self.columns.iter().map(|column| column.field)
    }

    pub(super) fn replace(&mut self, letter: char, field: &'static Field<T>) {
        for column in self.columns.iter_mut().filter(|column| column.field.0.contains(letter)) {
            column.field = field;
        }
    }

    fn line(&self, value: impl Fn(&Field<T>) -> String) -> String {
        let mut line = self.prefix.clone();
        for &Column { field, width, is_right_aligned, ref suffix } in &self.columns {
            let value = value(field);
            let shown = &value[..value.char_indices().nth(width).filter(|_| width > 0).map_or(value.len(), |it| it.0)];
            let padding = std::iter::repeat_n(' ', width.saturating_sub(shown.chars().count()));
            if is_right_aligned {
                line.extend(padding);
                line += shown;
            } else {
                line += shown;
                line.extend(padding);
            }
            line += suffix;
        }
        line
    }

    pub(super) fn line_of(&self, item: &T) -> String {
        self.line(|field| for_terminal(&field.3(item)))
    }

    /// The heading and the lines. Once, or with `--iterate` again and again.
    pub(super) fn print(&self, options: &Options, lines: impl Fn() -> Result<Vec<String>>) -> Result<ExitCode> {
        let interval = options.parse("iterate", values::positive)?;
        loop {
            let (lines, mut output) = (lines()?, BufWriter::with_capacity(64 << 10, io::stdout().lock()));
            if !options.has("noheader") {
                if options.has("long") || interval.is_some() {
                    writeln!(output, "{}", values::banner())?;
                }
                writeln!(output, "{}", self.line(|field| field.2.to_owned()))?;
            }
            for line in lines {
                writeln!(output, "{line}")?;
            }
            output.flush()?;
            let Some(seconds) = interval else { return Ok(ExitCode::SUCCESS) };
            writeln!(output)?;
            drop(output);
            std::thread::sleep(Duration::from_secs(seconds.into()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIELDS: &[Field<u32>] =
        &[("i", "jobid", "JOBID", u32::to_string), ("j", "name", "NAME", |_| "training".into())];

    #[test]
    fn a_value_is_padded_and_cut_to_its_width() {
        let line = |format: Result<Format<u32>>| format.unwrap().line(|field| field.3(&7));
        assert_eq!(line(Format::with_letters("<%.3i|%5j|%j>", FIELDS)), "<  7|train|training>");
        assert_eq!(line(Format::with_names("JobID:##,name:.9;,jobid", FIELDS)), format!("7## training;{:20}", "7"));
        assert!(Format::with_letters("%q", FIELDS).is_err() && Format::with_names("colour", FIELDS).is_err());
    }
}
