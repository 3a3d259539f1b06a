//! The fuzz target for what a verbs peer says on its TCP socket.

use std::collections::HashSet;

use super::conversation::{Setback, Talk, agree, agree_each};
use super::{Offer, rank};
use crate::error::Result;
use crate::harness::assert_fit_for_a_terminal;
use crate::transport::verbs::fuzz::notes;

/// The first byte chooses what the rest is: the opening of a negotiation, or the notes that follow one.
pub fn route(input: &[u8]) {
    let Some((&choice, rest)) = input.split_first() else { return };
    let rest = &rest[..rest.len().min(4096)];
    if choice % 2 == 0 { opening(rest) } else { notes(rest) }
}

impl Talk for &[u8] {
    fn send(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn recv(&mut self) -> Result<Vec<u8>> {
        Ok(self.to_vec())
    }
}

fn assert_is_plain(text: &str) {
    assert!(!text.contains(char::is_control), "{text:?}");
}

fn opening(mut said: &[u8]) {
    match agree_each(&mut said, (0..3).map(|_| Ok(Ok(((), Vec::new())))).collect()) {
        Ok(batch) => {
            batch.iter().filter_map(|it| it.as_ref().err()).for_each(|why| assert_is_plain(why))
        }
        Err(error) => assert_fit_for_a_terminal(&error),
    }
    let offer = match agree(&mut said, Ok(((), Vec::new()))) {
        Ok(((), bytes)) => Offer::decode(&bytes),
        Err(Setback::Failed(why)) => return assert_is_plain(&why),
        Err(Setback::Fatal(error)) => return assert_fit_for_a_terminal(&error),
    };
    let Some(Offer { candidates, lacks, .. }) = offer else { return };
    lacks.iter().for_each(|lack| assert_is_plain(lack));
    for candidate in &candidates {
        assert_is_plain(&candidate.to_string());
        assert!(candidate.max_message > 0);
    }
    let (clients, servers) = candidates.split_at(candidates.len() / 2);
    let ranked = rank::pairs(clients, servers, Some);
    let wishes = rank::Wishes { most: rank::MOST_RAILS, only_useful: true, turn: said.len() };
    let rails = rank::choose(&ranked, wishes, |_| None);
    for (side, ends) in [clients, servers].into_iter().enumerate() {
        let ports = HashSet::<_>::from_iter(rails.iter().map(|it| ends[it.pair[side]].port()));
        assert_eq!(ports.len(), rails.len());
    }
    for [client, server] in ranked.into_iter().map(|it| it.pair) {
        assert_eq!(clients[client].kind, servers[server].kind);
        _ = farside_verbs::Path::between(&clients[client].address, &servers[server].address);
    }
}
