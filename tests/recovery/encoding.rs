//! A value is restored exactly as it was saved, or the start is refused.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use proptest::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use spoutline::state::{Restored, Snapshot};
use spoutline::{Bolt, Outcome, Output, Topology, spout};
use tempfile::tempdir;

use crate::support::*;

pub trait State: Serialize + DeserializeOwned + Send + 'static {}
impl<T: Serialize + DeserializeOwned + Send + 'static> State for T {}

struct StoringBolt<T>(Arc<Mutex<Vec<T>>>);

impl<T: State> Bolt<()> for StoringBolt<T> {
    type Out = ();

    fn execute(&mut self, (): (), _: &mut Output<()>) -> Outcome {
        Ok(())
    }

    fn save(&mut self, state: &mut Snapshot) -> Outcome {
        self.0.lock().iter().enumerate().try_for_each(|(key, value)| state.put_keyed("kept", &key, value))
    }

    fn restore(&mut self, state: &Restored) -> Outcome {
        self.0.lock().extend(state.keyed::<usize, T>("kept")?.into_iter().map(|(_, value)| value));
        Ok(())
    }
}

fn create_storing_topology<T: State>(values: Vec<T>) -> (Topology, Arc<Mutex<Vec<T>>>) {
    let (topology, values) = (Topology::new("keep"), Arc::new(Mutex::new(values)));
    topology.spout("none", spout::iter([])).sink("keep", StoringBolt(values.clone()));
    (topology, values)
}

fn save_values<T: State>(values: Vec<T>) -> tempfile::TempDir {
    let directory = tempdir().unwrap();
    start_simulation(create_storing_topology(values).0, 0, create_config(&directory)).drain().unwrap();
    directory
}

fn read_as<T: State>(directory: tempfile::TempDir) -> Vec<T> {
    let (topology, values) = create_storing_topology(Vec::new());
    drop(start_simulation(topology, 0, create_config(&directory)));
    std::mem::take(&mut values.lock())
}

#[track_caller]
fn assert_round_trip<T: State + Clone + Debug + PartialEq>(values: impl Into<Vec<T>>) {
    let values = values.into();
    assert_eq!(read_as::<T>(save_values(values.clone())), values);
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Unit;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Wrapper(Option<u8>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Unit,
    Newtype(Option<Option<Box<Shape>>>),
    Tuple(i128, char, f32),
    Struct { inner: Vec<Shape>, text: String, number: Option<f64> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Address(IpAddr),
    Fields { nested: Option<Option<u8>>, unit: Unit, shape: Shape },
    Nothing,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Internal {
    Bare,
    Fields { at: f32 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", content = "of")]
enum Adjacent {
    Bare,
    Some(Option<()>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Flat {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    absent: Option<u8>,
    #[serde(flatten)]
    rest: BTreeMap<String, Option<Option<IpAddr>>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
struct Tagged {
    #[serde(skip_deserializing)]
    derived: u8,
}

#[test]
fn edge_case_values_round_trip() {
    let address = IpAddr::from([10, 0, 0, 1]);
    assert_round_trip([None, Some(None), Some(Some(None)), Some(Some(Some(())))]);
    assert_round_trip([None, Some(Unit)]);
    assert_round_trip([None, Some(Wrapper(None)), Some(Wrapper(Some(0xc0)))]);
    assert_round_trip([None, Some(serde_json::Value::Null), Some(serde_json::json!({"a": [1, -2.5, null]}))]);
    assert_round_trip([(u128::MAX, i128::MIN, u64::MAX, i64::MIN, f64::INFINITY, '\u{10ffff}')]);
    assert_round_trip([HashMap::from([((1, Some(None::<u8>)), "x".repeat(70_000)), ((1, None), "".into())])]);
    assert_round_trip([(SystemTime::now(), Duration::MAX, address, 1..2, std::ffi::CString::from(c"a"))]);
    assert_round_trip([Ok(()), Err(None::<u8>)]);
    let fields = Untagged::Fields { nested: Some(None), unit: Unit, shape: Shape::Newtype(Some(None)) };
    assert_round_trip([Untagged::Address(address), fields, Untagged::Nothing]);
    assert_round_trip([Internal::Bare, Internal::Fields { at: 0.1 }]);
    assert_round_trip([Adjacent::Bare, Adjacent::Some(None), Adjacent::Some(Some(()))]);
    let rest = [("a".into(), Some(None)), ("b".into(), Some(Some(address)))].into();
    assert_round_trip([Flat { absent: None, rest }]);
    assert_round_trip([Tagged { derived: 0 }]);
    assert_round_trip((245..265).map(|len| "x".repeat(len)).collect::<Vec<_>>());
    let [nan, zero] = read_as::<f64>(save_values(vec![f64::NAN, -0.0]))[..] else { panic!() };
    assert!(nan.is_nan() && zero.is_sign_negative());
}

fn generate_shapes() -> impl Strategy<Value = Shape> {
    let tuple = any::<(i128, char, f32)>().prop_map(|(a, b, c)| Shape::Tuple(a, b, c));
    prop_oneof![Just(Shape::Unit), tuple].prop_recursive(5, 40, 4, |shape| {
        let maybe = prop::option::of(prop::option::of(shape.clone().prop_map(Box::new)));
        let fields = (prop::collection::vec(shape, 0..4), ".*", any::<Option<f64>>());
        prop_oneof![
            maybe.prop_map(Shape::Newtype),
            fields.prop_map(|(inner, text, number)| Shape::Struct { inner, text, number }),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 16,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_nesting_round_trips(values in prop::collection::vec(generate_shapes(), 1..40)) {
        assert_round_trip(values);
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Before {
    count: u32,
}

#[test]
fn a_type_that_would_change_or_drop_a_value_is_refused() {
    #[derive(Serialize, Deserialize)]
    struct Renamed {
        #[serde(default)]
        total: u32,
    }
    fn assert_type_refused<New: State>(old: impl State) {
        assert_refused(
            create_storing_topology::<New>(Vec::new()).0,
            save_values(vec![old]),
            "the state type has changed",
        );
    }
    assert_type_refused::<String>(7);
    assert_type_refused::<u8>(256);
    assert_type_refused::<u64>(-1);
    assert_type_refused::<f64>(7);
    assert_type_refused::<f32>(0.1f64);
    assert_type_refused::<u64>(1.0);
    assert_type_refused::<(u8, u8)>((1, 2, 3));
    assert_type_refused::<Option<u8>>(Some(None::<u8>));
    assert_type_refused::<Renamed>(Before { count: 1 });
    assert_type_refused::<Shape>(Ok::<u8, u8>(1));
}

#[test]
fn a_type_may_grow() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct After {
        #[serde(default)]
        sum: f64,
        count: u64,
    }
    assert_eq!(read_as::<After>(save_values(vec![Before { count: 3 }])), [After { sum: 0.0, count: 3 }]);
}
