//! The name of each check, and how often it has been applied. One that is never applied proves nothing.

use std::cell::Cell;
use std::fmt;

macro_rules! checks {
    ($($name:ident),+ $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(super) enum Check { $($name),+ }

        const ALL: &[Check] = &[$(Check::$name),+];
    };
}

checks![
    // `fences`
    EachProcessHasAnAllocation,
    NoOtherGpuOpens,
    ActiveIsFenced,
    HardLimitIsSet,
    AttachedIsFenced,
    SharesFit,
    OpenGpuIsHeld,
    SignalIsOrdered,
    GraceIsKept,
    // `told`
    AnswerIsStored,
    RepeatIsHarmless,
    ReleaseStands,
    OnlyOwnersManage,
    NothingIsLost,
    StateNeverGoesBack,
    GpusStay,
    EndStands,
    ReasonIsTrue,
    EndingIsExplained,
    // `jobs`
    SubmitIsSynced,
    JobIsKept,
    NumbersGrow,
    NumberIsUnique,
    AttemptStartsOnce,
    StartIsSynced,
    // `control`
    CancelIsSynced,
    CancelledNeverStarts,
    HeldNeverStarts,
    NothingStartsEarly,
    // `dependencies`
    DependenciesHaveSucceeded,
    DependenciesHaveEnded,
    DependenciesHaveFailed,
    SameMemberHasSucceeded,
    // `reruns`
    RunsOnlyAsOftenAsAllowed,
    RetriesAreUsed,
    ContinuationsAreUsed,
    CutShortRunsAgain,
    CancelIsFinal,
    NoticeFollowsTheEnd,
    NoticeIsSent,
    // `outcomes`
    OwnExitDecides,
    EndedIsNoSuccess,
    OutcomeNamesTheEnding,
    EndingOutlivesLabel,
    ExitCodeIsTrue,
    UnstartedHasAReason,
    MemberAgreesWithAttempt,
    JobAgreesWithMembers,
    JobEndStands,
    // `limits`
    UserQuota,
    GroupQuota,
    ArrayThrottle,
    ReservationIsKeptFree,
    ReservationLasts,
    UserTimeLimit,
    UserRaisesNoPriority,
    TimeLimitIsNotEarly,
    TimeLimitIsEnforced,
    GraceIsCapped,
    KillIsOnTime,
    // `usage`
    UsageCountsOnce,
    UsageIsNotTooHigh,
    UsageIsNotTooLow,
    NoUsageWithoutAHold,
    // `queue`
    QueueIsCounted,
    QueueIsListed,
    PositionsAgree,
    // `progress`
    RoomIsUsed,
    FaultHoldsUpNobodyElse,
    EverythingEnds,
    JobHasEnded,
    NothingIsLeft,
];

/// Counts the check, and unless it holds, returns the words as an error. Where a check does not apply, do not call it.
macro_rules! promise {
    ($simulation:expr, $check:ident, $holds:expr, $($broken:tt)+) => {{
        let check = super::checks::Check::$check;
        $simulation.counts.add(check, 1);
        if !$holds {
            return Err(format!("{check:?}: {}", format_args!($($broken)+)));
        }
    }};
}
pub(super) use promise;

pub(super) struct Counts(Vec<Cell<u64>>);

impl Default for Counts {
    fn default() -> Self {
        Self(vec![Cell::default(); ALL.len()])
    }
}

impl Counts {
    pub(super) fn add(&self, check: Check, count: u64) {
        self.0[check as usize].update(|so_far| so_far + count);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Check, u64)> {
        ALL.iter().copied().zip(self.0.iter().map(Cell::get))
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|(check, count)| writeln!(f, "{count:>12} {check:?}"))
    }
}
