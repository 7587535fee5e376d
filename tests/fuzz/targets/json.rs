//! A body is split into items as serde_json reads it.

#![no_main]

use serde_json::Value;
use serde_json::value::RawValue;
use spoutline::listener::fuzz::json_items;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let items = json_items::<Value>(body);
    match serde_json::from_slice(body) {
        Ok(Value::Array(elements)) => assert_eq!(items, Some(elements)),
        Ok(value) => assert_eq!(items, Some(vec![value])),
        Err(_) => {}
    }
    let Some(items) = items else { return };
    let raw = json_items::<Box<RawValue>>(body).expect("what parses as values parses as raw values");
    assert_eq!(raw.iter().map(|raw| serde_json::from_str(raw.get()).unwrap()).collect::<Vec<Value>>(), items);
    // serde_json knows no byte order marks, and counts a batch's own brackets as a level.
    if body.is_ascii() && body.iter().filter(|byte| b"[{".contains(byte)).count() < 127 {
        let values = serde_json::Deserializer::from_slice(body).into_iter().collect::<Result<Vec<Value>, _>>().unwrap();
        assert!(values == items || values == [Value::Array(items)]);
    }
});
