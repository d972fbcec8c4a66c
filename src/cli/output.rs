//! Results on stdout, for people or for programs.

use std::{
    fmt::Display,
    io::{self, Write},
};

use comfy_table::{Table, presets::NOTHING};

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Format {
    /// Print JSON; a list is one object a line
    #[arg(long)]
    pub json: bool,
}

/// Unlike `println!`, this does not panic when the reader has gone.
pub fn print(line: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
}

pub fn print_table<H: ToString>(
    headings: impl IntoIterator<Item = H>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> io::Result<()> {
    let mut table = Table::new();
    table
        .load_preset(NOTHING)
        .set_header(headings.into_iter().map(|heading| printable(&heading.to_string())));
    table.add_rows(rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>()));
    print(table.trim_fmt())
}

/// Users' text must not drive the terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() }).collect()
}
