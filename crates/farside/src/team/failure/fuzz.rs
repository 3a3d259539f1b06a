//! The fuzz target for the notices among a job's ranks.

use super::agreement::Agreement;
use super::notice::{LONGEST, Notice};
use crate::collective::signature::Signature;
use crate::harness::assert_fit_for_a_terminal;
use crate::team::status::Status;

/// The first byte is how many calls a rank has made, and the rest a notice that it then hears.
pub fn notice(input: &[u8]) {
    let Some((&calls, rest)) = input.split_first() else { return };
    let Some(notice) = Notice::decode(&rest[..rest.len().min(LONGEST)]) else { return };
    assert!(Notice::decode(&notice.encode()).is_some(), "it cannot be passed on");
    let status = Status::new(0, 0, vec![0, 1], None);
    for call in 0..calls.into() {
        status.log.record(call, Signature { form: call, size: call }, call);
    }
    let failure = match notice {
        Notice::Lost { rank, error } => {
            status.record_loss(rank, &error);
            return status
                .failure_at(u64::MAX)
                .iter()
                .for_each(|it| assert_fit_for_a_terminal(&it.error));
        }
        Notice::Shrink { message, .. } => {
            let mut agreement = Agreement::default();
            agreement.begin(1, (0..20).collect());
            agreement.advance(|_, _| false);
            agreement.hear(0, message);
            agreement.advance(|_, _| false);
            return assert!(agreement.lost().iter().flatten().all(|rank| *rank < 20));
        }
        Notice::Failed { failure, .. } => failure,
        Notice::Calls { history, .. } => status.note_departure(1, history),
    };
    assert_fit_for_a_terminal(&failure.error);
    assert_fit_for_a_terminal(&status.explain_silence(1, calls.into(), &failure.error));
    let from_call = failure.from_call;
    assert!(status.record(failure) && !status.log.allows(from_call));
}
