//! A probe as data: a short list of steps that a process carries out where `execve` would be.
//!
//! As data, a probe needs no interpreter and no `unsafe` of its own, runs under any filter, and can
//! be handed to another sandbox. Every step is bounded.

pub mod machine;

use serde::{Deserialize, Serialize};

pub const BUFFER_BYTES: usize = 128 << 10;
pub const SLOTS: usize = 6;
/// The slot that counts the rounds of all [`Op::Repeat`]s.
pub const ROUND: u8 = 5;
pub const MOST_DRY_CALLS: usize = 8192;
pub const RECORD_BYTES: usize = 16 + 2 * MOST_DRY_CALLS;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Arg {
    Number(i64),
    /// What an earlier call saved.
    Slot(u8),
    /// The address of these bytes, which the call only reads.
    Bytes(Vec<u8>),
    /// The address of the probe's buffer, which starts as zeroes.
    Buffer,
    /// The address of a string made of `before`, a slot's value and `after`.
    Numbered {
        before: String,
        slot: u8,
        after: String,
    },
}

/// What a call's failure means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// The probe could not get as far as its attempt.
    Setup,
    /// The attempt was refused.
    Attempt,
    /// Like `Attempt`, but a complaint about the arguments shows that the kernel took the call.
    Reach,
    /// Nothing.
    Optional,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fact {
    SlotIs {
        slot: u8,
        one_of: Vec<i64>,
    },
    /// The 64 bits at this offset of the buffer.
    WordIs {
        offset: usize,
        value: u64,
    },
    WordIsSet {
        offset: usize,
    },
    BufferHolds(Vec<u8>),
    /// In the environment that the program would have had.
    EnvironmentHolds(Vec<u8>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Op {
    Call {
        number: u32,
        args: Vec<Arg>,
        role: Role,
        save: Option<u8>,
    },
    /// The attempt has failed unless this is so.
    Require(Fact),
    Repeat {
        times: u64,
        body: Vec<Op>,
    },
    Fork {
        body: Vec<Op>,
        role: Role,
    },
    Thread {
        body: Vec<Op>,
        role: Role,
    },
    /// Saves the 32 bits at an offset of the buffer.
    Load {
        slot: u8,
        offset: usize,
    },
    /// Writes to each page of the mapping whose address is in a slot.
    Touch {
        slot: u8,
        bytes: u64,
    },
    /// Computes until this thread has had so much CPU time.
    Burn {
        milliseconds: u64,
    },
    Arrive,
    /// Waits for this many [`Op::Arrive`]s.
    Await(u64),
    /// Succeeds if the new program exits with 0.
    Exec {
        program: Arg,
        argument: Option<Arg>,
    },
    /// getpid through the 32-bit entry.
    LegacyEntry,
    /// Makes each call behind a second filter that lets none execute, and records each errno.
    Dry(Vec<(u32, [u64; 6])>),
}

/// How far a probe got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Progress {
    NotStarted,
    Running,
    Execing,
    Finished,
    /// `errno` is 0 where a [`Fact`] was not so.
    Refused {
        call: Option<u32>,
        errno: i32,
    },
    SetupRefused {
        call: Option<u32>,
        errno: i32,
    },
}

impl Progress {
    const NO_CALL: u64 = u32::MAX as u64;
    /// It stopped waiting for its own processes, which on a slow host may just not have been done.
    pub const GAVE_UP: Self = Self::Refused { call: None, errno: libc::ETIMEDOUT };

    pub fn refused_call(self) -> Option<u32> {
        match self {
            Progress::Refused { call, .. } | Progress::SetupRefused { call, .. } => call,
            _ => None,
        }
    }

    /// One word, so that the first failure among several processes can be stored atomically.
    pub fn pack(self) -> u64 {
        let with = |kind: u64, call: Option<u32>, errno: i32| {
            kind | (errno as u64) << 8 | call.map_or(Self::NO_CALL, u64::from) << 32
        };
        match self {
            Progress::NotStarted => 0,
            Progress::Running => 1,
            Progress::Execing => 2,
            Progress::Finished => 3,
            Progress::Refused { call, errno } => with(4, call, errno),
            Progress::SetupRefused { call, errno } => with(5, call, errno),
        }
    }

    pub fn unpack(word: u64) -> Self {
        let (call, errno) =
            ((word >> 32 != Self::NO_CALL).then_some((word >> 32) as u32), (word as u32 >> 8) as i32);
        match word & 0xff {
            1 => Progress::Running,
            2 => Progress::Execing,
            3 => Progress::Finished,
            4 => Progress::Refused { call, errno },
            5 => Progress::SetupRefused { call, errno },
            _ => Progress::NotStarted,
        }
    }
}
