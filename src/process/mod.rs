//! Running the app as a child: its output, its terminal, its exit, and all of its descendants.

mod child;
mod output;
mod reaper;
mod tail;
mod terminal;

pub use child::{Child, Launcher, Tree, classify_start_error};
pub use output::Output;
pub use terminal::Terminal;
