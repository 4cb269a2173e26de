//! The prefix cache: a tree of the blocks that prefill alone has filled, each keyed by its parent and its rows.
//!
//! A node has its block's global pages. It may also have the windowed ones, which are held and evicted by themselves,
//! and a snapshot of the recurrent state.
//!
//! A sequence that holds a node holds its ancestors, and lets go of the deepest first. So the node that has been
//! unused for longest is always a leaf.

use std::collections::{BTreeMap, HashMap};

use soliton_graph::TokenId;
use soliton_plan::{PAGE_POSITIONS, PageId, StateId};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Block {
    pub tokens: [TokenId; PAGE_POSITIONS],
    /// The start and the key of each picture that has rows in it.
    pub pictures: Vec<(usize, [u8; 32])>,
    pub adapter: Option<u64>,
}

type Key = (Option<NodeId>, Block);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NodeId(u64);

/// One of a node's two sets of pages. The windowed ones are held only while the global ones are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pages {
    Global,
    Windowed,
}

#[derive(Default)]
struct Held {
    pages: Vec<PageId>,
    /// The sequences that hold them.
    users: usize,
    /// Their key in `unused`, if they have no users.
    released: Option<u64>,
}

struct Node {
    key: Key,
    /// Indexed by [`Pages`].
    held: [Held; 2],
    /// The recurrent state at the block's end, with its key in `snapshots`.
    snapshot: Option<(StateId, u64)>,
}

#[derive(Default)]
pub(crate) struct Prefixes {
    children: HashMap<Key, NodeId>,
    nodes: HashMap<NodeId, Node>,
    /// These two are in the order of last use.
    unused: BTreeMap<u64, (NodeId, Pages)>,
    snapshots: BTreeMap<u64, NodeId>,
    unused_pages: usize,
    clock: u64,
}

impl Prefixes {
    /// The pages that no sequence holds.
    pub fn unused(&self) -> usize {
        self.unused_pages
    }

    pub fn snapshots(&self) -> usize {
        self.snapshots.len()
    }

    /// The nodes of the longest cached prefix of `blocks`.
    pub fn find(&self, blocks: impl Iterator<Item = Block>) -> Vec<NodeId> {
        let child = |parent: &mut Option<NodeId>, block| {
            *parent = self.children.get(&(*parent, block)).copied();
            *parent
        };
        blocks.scan(None, child).collect()
    }

    /// The node for a block. If it is new, it has no pages, and must be [offered](Self::offer) its global ones.
    pub fn node_for(&mut self, parent: Option<NodeId>, block: Block) -> NodeId {
        let (key, new) = ((parent, block), NodeId(self.tick()));
        let node = *self.children.entry(key.clone()).or_insert(new);
        self.nodes.entry(node).or_insert(Node { key, held: Default::default(), snapshot: None });
        node
    }

    /// It is empty if the node has none.
    pub fn pages(&self, node: NodeId, which: Pages) -> &[PageId] {
        &self.nodes[&node].held[which as usize].pages
    }

    /// Gives a node the caller's `pages`, and holds them for the caller. If it has some already, they have the same
    /// bits: they take the place of the caller's, which are returned to be freed.
    pub fn offer(&mut self, node: NodeId, which: Pages, pages: &mut [PageId]) -> Vec<PageId> {
        self.hold(node, which);
        let held = self.held(node, which);
        if held.pages.is_empty() {
            held.pages = pages.to_vec();
            return Vec::new();
        }
        let redundant = pages.to_vec();
        pages.copy_from_slice(&held.pages);
        redundant
    }

    pub fn hold(&mut self, node: NodeId, which: Pages) {
        self.held(node, which).users += 1;
        self.unlist(node, which);
    }

    pub fn release(&mut self, node: NodeId, which: Pages) {
        let now = self.tick();
        let held = self.held(node, which);
        held.users -= 1;
        if held.users == 0 {
            held.released = Some(now);
            self.unused_pages += held.pages.len();
            self.unused.insert(now, (node, which));
        }
    }

    /// Removes the pages that have been unused for longest, and returns them. Global ones take their node with them,
    /// and so its snapshot.
    pub fn evict(&mut self) -> Option<(Vec<PageId>, Option<StateId>)> {
        let (_, &(node, which)) = self.unused.first_key_value()?;
        let mut pages = self.take_pages(node, Pages::Windowed);
        if which == Pages::Windowed {
            return Some((pages, None));
        }
        pages.extend(self.take_pages(node, Pages::Global));
        let state = self.take_snapshot(node);
        self.children.remove(&self.nodes.remove(&node)?.key);
        Some((pages, state))
    }

    pub fn has_snapshot(&self, node: NodeId) -> bool {
        self.nodes[&node].snapshot.is_some()
    }

    /// The node must have none.
    pub fn keep_snapshot(&mut self, node: NodeId, state: StateId) {
        let now = self.tick();
        self.node(node).snapshot = Some((state, now));
        self.snapshots.insert(now, node);
    }

    /// A node's snapshot, which becomes the last to be evicted.
    pub fn use_snapshot(&mut self, node: NodeId) -> Option<StateId> {
        self.take_snapshot(node).inspect(|&state| self.keep_snapshot(node, state))
    }

    pub fn evict_snapshot(&mut self) -> Option<StateId> {
        self.take_snapshot(*self.snapshots.first_key_value()?.1)
    }

    fn take_snapshot(&mut self, node: NodeId) -> Option<StateId> {
        let (state, used) = self.node(node).snapshot.take()?;
        self.snapshots.remove(&used);
        Some(state)
    }

    fn take_pages(&mut self, node: NodeId, which: Pages) -> Vec<PageId> {
        self.unlist(node, which);
        std::mem::take(&mut self.held(node, which).pages)
    }

    /// Takes pages off the list of unused ones, if they are on it.
    fn unlist(&mut self, node: NodeId, which: Pages) {
        let held = self.held(node, which);
        if let Some(released) = held.released.take() {
            self.unused_pages -= held.pages.len();
            self.unused.remove(&released);
        }
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn held(&mut self, node: NodeId, which: Pages) -> &mut Held {
        &mut self.node(node).held[which as usize]
    }

    fn node(&mut self, node: NodeId) -> &mut Node {
        self.nodes.get_mut(&node).expect("a shared block has a node")
    }
}
