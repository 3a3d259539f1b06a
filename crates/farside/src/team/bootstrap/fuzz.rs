//! The fuzz target for what is read while a team forms.

use super::launcher::{self, Launch};
use super::meeting::Welcome;
use super::root;
use super::tree::Tree;
use crate::harness::assert_fit_for_a_terminal;
use crate::team::contact::Contact;
use crate::team::wire::Reader;

/// The variables that launchers set, but for `PMI_FD`, which would be written to.
const VARIABLES: &str = "FARSIDE_RANK FARSIDE_SIZE FARSIDE_JOB RANK WORLD_SIZE LOCAL_WORLD_SIZE \
    MASTER_ADDR MASTER_PORT OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE \
    PMIX_NAMESPACE PMI_RANK PMI_SIZE MPI_LOCALNRANKS SLURM_PROCID SLURM_STEP_NUM_TASKS \
    SLURM_STEP_ID SLURM_STEP_NUM_NODES SLURM_STEP_NODELIST SLURM_NODEID";

/// The first byte chooses what the rest is: a contact, rank 0's answer, a caller's hello, or a
/// launcher's variables.
pub fn bootstrap(input: &[u8]) {
    let Some((&choice, rest)) = input.split_first() else { return };
    let error = match choice % 4 {
        0 => return contact(rest),
        1 => {
            _ = Tree::new(1, 3).entries(rest);
            Reader(rest).outcome().and_then(|outcome| outcome.map(Welcome::decode).err())
        }
        2 => {
            let launch = Launch { rank: 0, size: 3, job: "job".into(), ..Launch::default() };
            let hello = root::check(rest, &launch, &[false; 2]);
            hello
                .inspect(|hello| assert!((1..3).contains(&hello.rank)))
                .and_then(|hello| hello.contact)
                .err()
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

/// A contact that is read is written as one that reads the same, and its addresses can be ranked.
fn contact(bytes: &[u8]) {
    let Some(contact) = Contact::decode(bytes) else { return };
    let encoded = contact.encode();
    assert_eq!(Contact::decode(&encoded).unwrap().encode(), encoded);
    let addresses = Contact::simulated(0, 0).routes_to(&contact, Some(1));
    assert!(addresses.windows(2).all(|pair| pair[0].port() == pair[1].port()));
}
