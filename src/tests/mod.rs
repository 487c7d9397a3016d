//! The server, the stages and the proxy together, in-process and on a paused clock, so that timers take no real time.

mod drain;
mod harness;
mod heads;
mod stalls;
mod timeouts;
