#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anteroom::internals::parse_everything(bytes));
