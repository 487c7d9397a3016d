//! Running the app as a child: its output, its terminal, its ports, its exit, and all of its descendants.

mod child;
pub mod linux;
pub mod memory;
mod output;
pub mod ports;
mod reaper;
pub mod reloader;
mod tail;
mod terminal;

pub use child::{Child, Launcher, Tree, obstacle};
pub use output::Output;
pub use terminal::Terminal;
