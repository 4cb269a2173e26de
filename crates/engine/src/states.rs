//! One sequence's recurrent state, and the snapshots that stand in for truncating it.

use soliton_plan::StateId;

/// What a snapshot is kept for. Each kind keeps its latest few, so that a long reply cannot push out its prompt's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// At a chunk's last point of the grid: where the next turn of a chat starts.
    Prompt,
    /// Before a launch: where a reply goes on after a stop, a cancel or a short rewind.
    Reply,
}

const KEPT: usize = 2;

/// The states of a sequence with all its snapshots.
pub(crate) const fn per_sequence(helped: bool) -> usize {
    required(helped) + 2 * KEPT
}

/// The states without which a sequence cannot run.
pub(crate) const fn required(helped: bool) -> usize {
    1 + helped as usize
}

#[derive(Clone, Copy)]
struct Snapshot {
    state: StateId,
    position: usize,
    purpose: Purpose,
}

/// A state, and where it is saved before a run that a helper could spoil.
#[derive(Clone, Copy)]
pub(crate) struct Backup {
    pub live: StateId,
    pub saved: StateId,
}

pub(crate) struct States {
    pub live: StateId,
    saved: Option<StateId>,
    /// How many tokens the live state has seen, if that is known.
    pub seen: Option<usize>,
    /// In order of position.
    snapshots: Vec<Snapshot>,
    /// Those that the chunk under way is to leave. See [`Chunk::snapshots`](soliton_plan::Chunk::snapshots).
    pub due: Vec<(usize, StateId)>,
}

/// Where a sequence goes on from.
pub(crate) struct Resume {
    pub position: usize,
    /// To be copied to the live state.
    pub snapshot: Option<StateId>,
    /// Snapshots of tokens that the sequence no longer has.
    pub freed: Vec<StateId>,
}

impl States {
    /// Takes the [`required`] states.
    pub fn new(states: &[StateId]) -> Self {
        Self { live: states[0], saved: states.get(1).copied(), seen: None, snapshots: Vec::new(), due: Vec::new() }
    }

    pub fn backup(&self) -> Option<Backup> {
        self.saved.map(|saved| Backup { live: self.live, saved })
    }

    /// Finds the latest `usable` position that has a state. Position 0 needs none.
    pub fn resume(&mut self, usable: impl Fn(usize) -> bool) -> Resume {
        let mut freed = self.drop_due();
        freed.extend(self.snapshots.extract_if(.., |snapshot| !usable(snapshot.position)).map(|s| s.state));
        let (position, snapshot) = match (self.seen.filter(|&seen| usable(seen)), self.snapshots.last()) {
            (Some(seen), _) => (seen, None),
            (None, Some(snapshot)) => (snapshot.position, Some(snapshot.state)),
            (None, None) => (0, None),
        };
        self.seen = Some(position);
        Resume { position, snapshot, freed }
    }

    /// The state that a snapshot at `position` should be copied to, if the last is `spacing` behind and there is
    /// room. Its old contents are forgotten. `spare` gives a free state.
    pub fn room_for(
        &mut self,
        purpose: Purpose,
        position: usize,
        spacing: usize,
        spare: impl FnOnce() -> Option<StateId>,
    ) -> Option<StateId> {
        let latest = self.snapshots.last().map_or(0, |snapshot| snapshot.position);
        if position < latest + spacing {
            return None;
        }
        let alike = |snapshot: &Snapshot| snapshot.purpose == purpose;
        let fresh = (self.snapshots.iter().filter(|snapshot| alike(snapshot)).count() < KEPT).then(spare).flatten();
        fresh.or_else(|| Some(self.snapshots.remove(self.snapshots.iter().position(alike)?).state))
    }

    pub fn keep(&mut self, purpose: Purpose, position: usize, state: StateId) {
        self.snapshots.push(Snapshot { state, position, purpose });
    }

    pub fn drop_snapshots(&mut self) -> Vec<StateId> {
        self.snapshots.drain(..).map(|snapshot| snapshot.state).collect()
    }

    pub fn drop_due(&mut self) -> Vec<StateId> {
        self.due.drain(..).map(|(_, state)| state).collect()
    }

    pub fn into_all(mut self) -> Vec<StateId> {
        [self.live].into_iter().chain(self.saved).chain(self.drop_snapshots()).chain(self.drop_due()).collect()
    }
}
