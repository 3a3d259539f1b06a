//! The fuzz target for what is read while a team forms.

use std::net::{Ipv6Addr, SocketAddr};

use super::card::{Card, Directory};
use super::{Launch, door, launcher, meeting};
use crate::collective::wire::Reader;
use crate::harness::assert_fit_for_a_terminal;

/// The variables that launchers set, but for `PMI_FD`, which would be written to.
const VARIABLES: &str = "FARSIDE_RANK FARSIDE_SIZE FARSIDE_JOB RANK WORLD_SIZE LOCAL_WORLD_SIZE \
    MASTER_ADDR MASTER_PORT OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE \
    PMIX_NAMESPACE PMI_RANK PMI_SIZE MPI_LOCALNRANKS SLURM_PROCID SLURM_STEP_NUM_TASKS \
    SLURM_STEP_ID SLURM_STEP_NUM_NODES SLURM_STEP_NODELIST";

/// The first byte chooses what the rest is: a card, rank 0's answer, a caller's hello, or a
/// launcher's variables.
pub fn bootstrap(input: &[u8]) {
    let Some((&choice, rest)) = input.split_first() else { return };
    let error = match choice % 4 {
        0 => return card(rest),
        1 => meeting::decode(rest).and_then(Result::err),
        2 => {
            let launch = Launch { rank: 0, size: 3, job: "job".into(), root: None };
            let admitted = door::admit(Ok(rest.to_vec()), &launch, &[None, None]);
            admitted.inspect(|rank| assert!((1..3).contains(rank))).err()
        }
        _ => {
            let text = String::from_utf8_lossy(rest);
            let get = |name: &str| {
                let mut pairs = VARIABLES.split_whitespace().zip(text.split('\0'));
                Some(pairs.find(|pair| pair.0 == name && !pair.1.is_empty())?.1.to_owned())
            };
            launcher::read(&get, std::iter::empty(), None).err()
        }
    };
    error.inspect(assert_fit_for_a_terminal);
}

/// A card that is read is written as one that reads the same, and its addresses can be ranked.
fn card(bytes: &[u8]) {
    let Some(card) = Card::decode(&mut Reader(bytes)) else { return };
    let encoded = card.encode();
    let again = Card::decode(&mut Reader(&encoded)).unwrap();
    assert_eq!(again.encode(), encoded);
    let (mut cards, place) = (vec![card, again], SocketAddr::from((Ipv6Addr::UNSPECIFIED, 7)));
    cards[0].is_crowded(&cards);
    cards[0].network ^= cards[0].nonce;
    let addresses = Directory::new(0, cards, vec![place; 2]).addresses(1);
    assert!(addresses.iter().all(|address| address.port() == 7));
}
