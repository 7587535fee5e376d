//! Joins: two streams share one set of windows, and each window collects both sides by key.

use serde::{Deserialize, Serialize, Serializer};

use super::emit_mode::{EmitMode, FullResults};
use super::key::{KeyOf, Storable};
use super::time::TimeOf;
use super::windows::WithLate;
use super::{Aggregate, Events, Windowed, Windows};
use crate::{Either, Stream};

/// The events of both sides for one key and window.
#[derive(Clone, Deserialize)]
struct Group<L, R> {
    left: Vec<L>,
    right: Vec<R>,
    /// How many leading events of `left` and of `right` have been paired in earlier results. Absent in state format 1.
    #[serde(default)]
    paired_counts: (usize, usize),
}

impl<L: Serialize, R: Serialize> Serialize for Group<L, R> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.paired_counts {
            (0, 0) => (&self.left, &self.right).serialize(serializer),
            counts => (&self.left, &self.right, counts).serialize(serializer),
        }
    }
}

impl<L: Clone, R: Clone> Group<L, R> {
    /// Returns the pairs that no earlier revision has emitted.
    fn into_new_pairs(self) -> impl Iterator<Item = (L, R)> {
        let Self { left, right, paired_counts: (paired_left, paired_right) } = self;
        let right_count = right.len();
        let indexes = (0..left.len()).flat_map(move |left_index| {
            let first = if left_index < paired_left { paired_right } else { 0 };
            (first..right_count).map(move |right_index| (left_index, right_index))
        });
        indexes.map(move |(left_index, right_index)| (left[left_index].clone(), right[right_index].clone()))
    }
}

/// The aggregate that collects the events of both sides.
#[derive(Clone)]
struct CollectSides;

impl<L: Storable, R: Storable> Aggregate<Either<L, R>> for CollectSides {
    type State = Group<L, R>;
    type Out = (Vec<L>, Vec<R>);
    const GROWS: bool = true;

    fn start(&self, event: &Either<L, R>) -> Self::State {
        let (left, right) = match event.clone() {
            Either::Left(event) => (vec![event], Vec::new()),
            Either::Right(event) => (Vec::new(), vec![event]),
        };
        Group { left, right, paired_counts: (0, 0) }
    }

    fn add(&self, group: &mut Self::State, event: &Either<L, R>) {
        match event.clone() {
            Either::Left(event) => group.left.push(event),
            Either::Right(event) => group.right.push(event),
        }
    }

    fn merge(&self, group: &mut Self::State, other: &Self::State) {
        group.left.extend_from_slice(&other.left);
        group.right.extend_from_slice(&other.right);
    }

    fn finish(&self, group: Self::State) -> Self::Out {
        (group.left, group.right)
    }

    fn describe(&self) -> String {
        "join".into()
    }
}

/// The mode of an inner join: a revision has only the pairs that its late events add.
struct IncrementalPairs;

impl<T, L, R> EmitMode<T, Group<L, R>> for IncrementalPairs {
    const IS_INCREMENTAL: bool = true;

    fn mark_emitted(group: &mut Group<L, R>) {
        group.paired_counts = (group.left.len(), group.right.len());
    }
}

/// The stream of each window's events from both sides, and the side stream of rejected events.
type Groups<K, L, R> = WithLate<K, (Vec<L>, Vec<R>), Either<L, R>>;

/// # Joins
///
/// The other stream has its own key selector, timestamps and lag. Its key type and its kind of time must match this
/// stream's. A window closes when the watermarks of both have passed its end.
impl<L: Storable, C: TimeOf<L>, K: KeyOf<L>> Windows<L, C, K> {
    /// Emits each pair of an event of this stream and one of `other` that share a key and a window.
    ///
    /// Pairs are generated lazily, under back-pressure. A late event emits only the additional pairs, with the window's
    /// next [`revision`](Windowed::revision).
    pub fn join<R: Storable>(
        self,
        other: Events<R, impl TimeOf<R>, impl KeyOf<R, Key = K::Key>>,
    ) -> Stream<Windowed<K::Key, (L, R)>> {
        let (groups, late) = self.build_cogroup::<IncrementalPairs, _, _>(other, false);
        late.discard();
        let tasks = groups.sending_tasks();
        let name = groups.generate_name("pairs");
        let pairs = groups.tasks(tasks).flat_map(|group| {
            let Windowed { key, start, end, value: group, is_final, revision } = group;
            group.into_new_pairs().map(move |value| Windowed {
                key: key.clone(),
                start,
                end,
                value,
                is_final,
                revision,
            })
        });
        pairs.named(&name)
    }

    /// Emits the events of both streams for each key and window. One side may have none, so this is the outer join.
    ///
    /// A late event causes a revision with all of the window's events.
    #[expect(clippy::type_complexity, reason = "an alias would hide the type from users")]
    pub fn cogroup<R: Storable>(
        self,
        other: Events<R, impl TimeOf<R>, impl KeyOf<R, Key = K::Key>>,
    ) -> Stream<Windowed<K::Key, (Vec<L>, Vec<R>)>> {
        let (groups, late) = self.build_cogroup::<FullResults, _, _>(other, false);
        late.discard();
        groups.map_inline(|row| row.map(|group| CollectSides.finish(group)))
    }

    /// Like [`cogroup`](Self::cogroup), but events that would be dead letters go to a second stream.
    pub fn cogroup_with_late<R: Storable, D: TimeOf<R>>(
        self,
        other: Events<R, D, impl KeyOf<R, Key = K::Key>>,
    ) -> Groups<K::Key, L, R> {
        let (groups, late) = self.build_cogroup::<FullResults, _, _>(other, true);
        (groups.map_inline(|row| row.map(|group| CollectSides.finish(group))), late)
    }

    fn build_cogroup<M: EmitMode<Either<L, R>, Group<L, R>>, R: Storable, D: TimeOf<R>>(
        self,
        other: Events<R, D, impl KeyOf<R, Key = K::Key>>,
        has_side_stream: bool,
    ) -> WithLate<K::Key, Group<L, R>, Either<L, R>> {
        if C::IS_EVENT_TIME != D::IS_EVENT_TIME {
            self.events.refuse("only one side of a join has `event_time`; give it to both or to neither");
        }
        let (builder, spec) =
            (self.events.start_operator("join"), self.spec.with_min_hold_delay(other.get_firing_delay()));
        let left = self.events.add_forward_stage("left", &builder, Either::Left);
        let right = other.add_forward_stage("right", &builder, Either::Right);
        spec.add_keyed_stage::<M, _, _, _>(builder, left.merge(right), CollectSides, has_side_stream, &())
    }
}
