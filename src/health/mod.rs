//! Conditions and their transitions. Plain values: nothing here does I/O or reads a clock.

mod condition;
mod exit;
mod state;

pub use condition::{CONTAINER_FAILED, Condition, Conditions, Message, Reason, Status, Verdict};
pub use exit::Exit;
pub use state::{AppOwner, Availability, Epoch, Event, Gate, Health, StartError};
