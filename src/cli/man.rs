//! One man page for all commands, where clap_mangen by itself would write one for each.

use std::io;

use clap::Command;
use clap_mangen::Man;

pub fn page(root: Command) -> io::Result<String> {
    let mut root = root.disable_help_subcommand(true);
    root.build();
    let mut page = sections(&root, &[Man::render_title, Man::render_name_section, Man::render_synopsis_section])?;
    page += &format!(".SH DESCRIPTION\n{}", as_paragraphs(&root)?);
    for command in root.get_subcommands() {
        page += &format!(".SH \"ANTEROOM {}\"\n", command.get_name().to_uppercase());
        page += &as_paragraphs(command)?;
        page += &sections(command, &[Man::render_options_section])?.replace("\n.SH ", "\n.SS ");
    }
    Ok(page)
}

/// The description and the examples, without their headings.
fn as_paragraphs(command: &Command) -> io::Result<String> {
    let text = sections(command, &[Man::render_description_section, Man::render_extra_section])?;
    Ok(text.lines().map(|line| if line.starts_with(".SH ") { ".PP" } else { line }).flat_map(|it| [it, "\n"]).collect())
}

type Section = fn(&Man, &mut dyn io::Write) -> io::Result<()>;

fn sections(command: &Command, sections: &[Section]) -> io::Result<String> {
    let man = Man::new(command.clone());
    let mut text = Vec::new();
    sections.iter().try_for_each(|section| section(&man, &mut text))?;
    Ok(String::from_utf8_lossy(&text).into())
}
