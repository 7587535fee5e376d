//! Fuzzes the input of a sink (frames, commands, query strings and ids) and its SSE encoding.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| spoutline::sink::http::fuzz::check(data));
