//! The list of commands in `gpufence --help`, in groups by reader. clap has headings only for flags.

use std::fmt::Write;

use clap::Command;
use clap::builder::StyledStr;

/// Each heading, with the first command below it. The others follow in the order in which they are declared.
const GROUPS: [(&str, &str); 3] =
    [("To run jobs", "status"), ("To run the host", "doctor"), ("For schedulers and other programs", "allocate")];

/// The same program, with the groups in its help. Its commands are hidden, so it is no use for manuals and completions.
pub(super) fn with_groups(program: Command) -> Command {
    let commands: Vec<&Command> = program.get_subcommands().filter(|command| !command.is_hide_set()).collect();
    let heading_at = |command: &Command| GROUPS.iter().find(|(_, first)| *first == command.get_name());
    let (mut text, style) = (StyledStr::new(), *program.get_styles().get_header());
    for group in commands.chunk_by(|_, next| heading_at(next).is_none()) {
        let (heading, _) = heading_at(group[0]).expect("the first command begins a group");
        let mut list = Command::new("")
            .disable_help_subcommand(true)
            .subcommands(group.iter().copied().cloned())
            .help_template("{subcommands}");
        let _ = write!(text, "{style}{heading}:{style:#}\n{}\n", list.render_help().ansi());
    }
    let usage = program.clone().render_usage();
    let template = format!("{{about-with-newline}}\n{}\n\n{}{{all-args}}{{after-help}}", usage.ansi(), text.ansi());
    program.mut_subcommands(|command| command.hide(true)).help_template(template)
}
