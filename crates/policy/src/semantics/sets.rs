//! Sets of argument registers, as binary decision diagrams over their 6 × 64 bits. Equal sets are one node.

use crate::error::{Error, Result};
use crate::syscalls::{Condition, Test};
use rustc_hash::FxHashMap as HashMap;
use std::cell::{Cell, RefCell};
use std::ops::{BitAnd, BitOr, Not, Sub};

/// Docker's default takes a thousandth of this.
const MOST_STEPS: usize = 3_000_000;
const EMPTY: u32 = 0;
const FULL: u32 = 1;

/// A test of one bit. The arguments come in order, each from its highest bit.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Node {
    position: u16,
    branches: [u32; 2],
}

impl Node {
    fn index_and_bit(self) -> (usize, u64) {
        (usize::from(self.position / 64), 1 << (63 - self.position % 64))
    }
}

#[derive(Default)]
pub struct Sets {
    nodes: RefCell<Vec<Node>>,
    known: RefCell<HashMap<Node, u32>>,
    choices: RefCell<HashMap<[u32; 3], u32>>,
    steps: Cell<usize>,
}

#[derive(Clone, Copy)]
pub struct Set<'a>(u32, &'a Sets);

/// The registers whose bits under each mask have that value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cube {
    pub masks: [u64; 6],
    pub values: [u64; 6],
}

impl Sets {
    /// Once the work is too much, every operation is quick and wrong, so no result leaves unchecked.
    pub fn with<T>(work: impl FnOnce(&Sets) -> T) -> Result<T> {
        let leaf = |id| Node { position: u16::MAX, branches: [id; 2] };
        let sets = Sets { nodes: vec![leaf(EMPTY), leaf(FULL)].into(), ..Sets::default() };
        let result = work(&sets);
        match sets.steps.get() > MOST_STEPS {
            true => Err(Error::input(
                "the argument rules are too intricate to analyse exactly; use fewer masks or values",
            )),
            false => Ok(result),
        }
    }

    fn is_spent(&self) -> bool {
        self.steps.replace(self.steps.get() + 1) >= MOST_STEPS
    }

    pub fn none(&self) -> Set<'_> {
        Set(EMPTY, self)
    }

    fn get(&self, id: u32) -> Node {
        self.nodes.borrow()[id as usize]
    }

    fn node(&self, position: u16, branches: [u32; 2]) -> u32 {
        if branches[0] == branches[1] || self.is_spent() {
            return branches[0];
        }
        let (node, mut nodes) = (Node { position, branches }, self.nodes.borrow_mut());
        *self.known.borrow_mut().entry(node).or_insert_with(|| {
            nodes.push(node);
            nodes.len() as u32 - 1
        })
    }

    /// The second set where the first holds, and the third elsewhere.
    fn choose(&self, ids @ [test, yes, no]: [u32; 3]) -> u32 {
        match ids {
            [EMPTY, ..] => return no,
            [_, FULL, EMPTY] => return test,
            _ if test == FULL || yes == no || self.is_spent() => return yes,
            _ => {}
        }
        if let Some(known) = self.choices.borrow().get(&ids) {
            return *known;
        }
        let position = self.get(test).position.min(self.get(yes).position).min(self.get(no).position);
        let given = |bit: usize| {
            ids.map(|id| if self.get(id).position == position { self.get(id).branches[bit] } else { id })
        };
        let chosen = self.node(position, [0, 1].map(|bit| self.choose(given(bit))));
        self.choices.borrow_mut().insert(ids, chosen);
        chosen
    }

    /// Where the masked argument is `value`. At the highest bit that differs, `[below, above]` decide.
    fn compared(&self, index: u8, mask: u64, value: u64, [below, above]: [u32; 2]) -> Set<'_> {
        let test = |rest, bit: u16| {
            self.node(
                u16::from(index) * 64 + 63 - bit,
                if value >> bit & 1 == 1 { [below, rest] } else { [rest, above] },
            )
        };
        Set((0..64).filter(|bit| mask >> bit & 1 == 1).fold(FULL, test), self)
    }

    pub fn equal(&self, index: u8, mask: u64, value: u64) -> Set<'_> {
        if value & !mask == 0 { self.compared(index, mask, value, [EMPTY; 2]) } else { self.none() }
    }

    pub fn of_cube(&self, cube: &Cube) -> Set<'_> {
        (0..6).fold(!self.none(), |set, index| {
            set.where_equal(index as u8, cube.masks[index], cube.values[index])
        })
    }

    /// Where every condition holds.
    pub fn all_of(&self, conditions: &[Condition]) -> Set<'_> {
        conditions.iter().fold(!self.none(), |all, Condition { index, width, test }| {
            let any = |mask: u64, values: &[u64]| {
                values
                    .iter()
                    .fold(self.none(), |any, value| any | self.equal(*index, mask & width.mask(), *value))
            };
            all & match test {
                Test::OneOf { mask, values } => any(*mask, values),
                Test::NoneOf { mask, values } => !any(*mask, values),
                Test::Range { min, .. } if *min > width.mask() => self.none(),
                Test::Range { min, max } => {
                    self.compared(*index, width.mask(), *min, [EMPTY, FULL])
                        & self.compared(*index, width.mask(), width.mask().min(*max), [FULL, EMPTY])
                }
            }
        })
    }
}

impl<'a> Set<'a> {
    pub fn is_empty(self) -> bool {
        self.0 == EMPTY
    }

    pub fn is_full(self) -> bool {
        self.0 == FULL
    }

    pub fn where_equal(self, index: u8, mask: u64, value: u64) -> Self {
        self & self.1.equal(index, mask, value)
    }

    /// With every register that differs from a member only in the bits of `masks`.
    pub fn whatever(self, masks: [u64; 6]) -> Self {
        self.freed(masks, &mut HashMap::default())
    }

    fn freed(self, masks: [u64; 6], done: &mut HashMap<u32, Self>) -> Self {
        let Set(id, sets) = self;
        if let Some(known) = done.get(&id).or((id <= FULL).then_some(&self)) {
            return *known;
        }
        let node = sets.get(id);
        let (index, bit) = node.index_and_bit();
        let [low, high] = node.branches.map(|branch| Set(branch, sets).freed(masks, done));
        let freed = if masks[index] & bit == 0 {
            Set(sets.node(node.position, [low.0, high.0]), sets)
        } else {
            low | high
        };
        *done.entry(id).or_insert(freed)
    }

    /// Disjoint parts that make up the set, from its least member on.
    pub fn cubes(self) -> impl Iterator<Item = Cube> {
        let (sets, mut pending) = (self.1, vec![(self.0, Cube::default())]);
        std::iter::from_fn(move || {
            loop {
                match pending.pop()? {
                    (EMPTY, _) => {}
                    (FULL, cube) => return Some(cube),
                    (id, mut low) => {
                        let node = sets.get(id);
                        let (index, bit) = node.index_and_bit();
                        low.masks[index] |= bit;
                        let mut high = low;
                        high.values[index] |= bit;
                        pending.extend([(node.branches[1], high), (node.branches[0], low)]);
                    }
                }
            }
        })
    }
}

impl PartialEq for Set<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Not for Set<'_> {
    type Output = Self;

    fn not(self) -> Self {
        Set(self.1.choose([self.0, EMPTY, FULL]), self.1)
    }
}

impl BitAnd for Set<'_> {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Set(self.1.choose([self.0, other.0, EMPTY]), self.1)
    }
}

impl BitOr for Set<'_> {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Set(self.1.choose([other.0, FULL, self.0]), self.1)
    }
}

impl Sub for Set<'_> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Set(self.1.choose([other.0, EMPTY, self.0]), self.1)
    }
}
