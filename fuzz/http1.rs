#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anteroom::internals::relay_http1(bytes));
