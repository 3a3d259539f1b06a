//! The fuzz target for the notices among a job's ranks.

use super::notice::{LONGEST, Notice};
use crate::collective::ledger::Ledger;
use crate::collective::signature::Signature;
use crate::harness::assert_fit_for_a_terminal;

/// The first byte is how many calls a rank has made, and the rest a notice that it then hears.
pub fn notice(input: &[u8]) {
    let Some((&calls, rest)) = input.split_first() else { return };
    let Some(notice) = Notice::decode(&rest[..rest.len().min(LONGEST)]) else { return };
    assert!(Notice::decode(&notice.encode()).is_some(), "it cannot be passed on");
    let ledger = Ledger::new(0, 0, vec![0, 1]);
    for call in 0..calls.into() {
        ledger.record(call, Signature { form: call, size: call }, call);
    }
    let verdict = match notice {
        Notice::Lost { rank, error } => ledger.mourn(rank, &error).unwrap(),
        Notice::Failed { verdict, .. } => verdict,
        Notice::Calls { history, .. } => ledger.see_off(1, history),
    };
    assert_fit_for_a_terminal(&verdict.error);
    assert_fit_for_a_terminal(&ledger.explain_silence(1, calls.into(), &verdict.error));
    let from_call = verdict.from_call;
    assert!(ledger.condemn(verdict) && !ledger.allows(from_call));
}
