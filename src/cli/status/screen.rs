//! Lines and tables that keep within a width. All text is made safe on its way in.

use std::fmt::Display;

use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use crate::cli::output;

const GAP: &str = "  ";

#[derive(Clone, Default)]
pub(super) struct Cell {
    text: String,
    style: Style,
}

pub(super) fn plain(text: impl Display) -> Cell {
    styled(Style::new(), text)
}

pub(super) fn styled(style: Style, text: impl Display) -> Cell {
    Cell { text: output::safe(text), style }
}

pub(super) struct Screen {
    pub text: String,
    columns: usize,
    colour: bool,
}

impl Screen {
    pub(super) fn new(columns: usize, colour: bool) -> Self {
        Self { text: String::new(), columns, colour }
    }

    /// A paragraph, wrapped with a hanging indent.
    pub(super) fn paragraph(&mut self, cell: &Cell) {
        let (mut rest, mut indent) = (cell.text.as_str(), "");
        loop {
            let fitting = head(rest, self.columns - indent.len());
            let at_space = fitting.rfind(' ').filter(|at| *at > 0 && fitting.len() < rest.len());
            let line = &fitting[..at_space.unwrap_or(fitting.len())];
            self.text += &format!("{indent}{}\n", self.paint(cell.style, line));
            (rest, indent) = (rest[line.len()..].trim_start(), GAP);
            if rest.is_empty() {
                return;
            }
        }
    }

    /// A table after a blank line, or nothing if it has no rows. The widest columns give way first.
    pub(super) fn table<const N: usize>(&mut self, header: [&str; N], mut rows: Vec<[Cell; N]>) {
        if rows.is_empty() {
            return;
        }
        rows.insert(0, header.map(|title| styled(Style::new().bold(), title)));
        let mut widths: [usize; N] =
            std::array::from_fn(|n| rows.iter().map(|row| row[n].text.width()).max().unwrap_or(0));
        while widths.iter().sum::<usize>() + GAP.len() * (N - 1) > self.columns {
            *widths.iter_mut().max().expect("a table has columns") -= 1;
        }
        self.text.push('\n');
        for row in rows {
            let cells = row.iter().zip(widths).map(|(cell, width)| {
                let fits = cell.text.width() <= width;
                let text = if fits { cell.text.clone() } else { format!("{}…", head(&cell.text, width - 1)) };
                self.paint(cell.style, &text) + &" ".repeat(width.saturating_sub(text.width()))
            });
            let line = cells.collect::<Vec<_>>().join(GAP);
            self.text += line.trim_end();
            self.text.push('\n');
        }
    }

    fn paint(&self, style: Style, text: &str) -> String {
        if self.colour { format!("{style}{text}{style:#}") } else { text.to_owned() }
    }
}

/// The longest start of `text` that fits.
fn head(text: &str, columns: usize) -> &str {
    if text.width() <= columns {
        return text;
    }
    let ends = text.char_indices().map(|(at, _)| at).take_while(|end| text[..*end].width() <= columns);
    &text[..ends.last().unwrap_or(0)]
}
