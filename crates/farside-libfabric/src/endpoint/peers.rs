//! Connecting on first use. A pair of endpoints has one connection, so that a receive can name it.
//!
//! When both call at once, the call of the greater id is the one that is accepted.

use farside::{ErrorKind, Incoming};
use foldhash::HashMap;

use super::{Link, State};
use crate::completion::Failure;
use crate::error::{Result, code};
use crate::name::Name;
use crate::sys::constants::{FI_EAGAIN, FI_ECANCELED, FI_ENOAV};

/// The reason for turning down the lesser of two calls, by which its caller knows to try again.
const CROSSED: &str = "the two calls crossed";

pub struct Peers {
    own: Name,
    by_name: HashMap<Name, Peer>,
    /// The connections that the program's addresses have led to.
    by_address: Vec<Option<Route>>,
    /// Further connections of peers that know this endpoint by several names.
    others: Vec<Link>,
    /// The accepted end of the connection to itself.
    from_itself: Option<Link>,
}

enum Peer {
    Dialling,
    Dialled(Link),
    Accepted(Link),
    /// The next operation fails with this, and the one after it dials again.
    Unreachable(farside::Error),
}

/// The two are the same, except to oneself.
#[derive(Clone)]
pub struct Route {
    pub to: Link,
    pub from: Link,
}

struct Dial {
    name: Name,
    /// How many of its addresses have failed.
    failed: usize,
}

impl Peers {
    pub fn new(own: Name) -> Self {
        let (by_name, by_address, others, from_itself) = Default::default();
        Self { own, by_name, by_address, others, from_itself }
    }

    /// A connection that still works stays, since the peer may go on using it.
    pub fn forget(&mut self, address: u64, name: &Name) {
        self.by_address.get_mut(address as usize).map(Option::take);
        self.others.retain(|link| link.check().is_ok());
        if let Some(Peer::Dialled(link) | Peer::Accepted(link)) = self.by_name.get(name)
            && link.check().is_err()
        {
            self.by_name.remove(name);
        }
    }

    /// An MPI shows only the number, so the text goes to the log too, with the peer's rank.
    #[cold]
    pub fn explain(&self, error: &farside::Error) -> Box<Failure> {
        if error.kind() == ErrorKind::Cancelled {
            return Failure::new(FI_ECANCELED, "");
        }
        let is_meant = |(_, peer): &(_, &Peer)| match peer {
            Peer::Dialled(link) | Peer::Accepted(link) => Some(link.peer_addr()) == error.peer(),
            _ => false,
        };
        let text = match self.by_name.iter().find(is_meant) {
            Some((name, _)) => format!("{name}: {error}"),
            None => error.to_string(),
        };
        tracing::warn!("{text}");
        Failure::new(code(error), &text)
    }

    /// For an address that [`State::reach`] has just reached.
    #[inline]
    pub fn route(&self, address: u64) -> &Route {
        self.by_address[address as usize].as_ref().expect("the address was reached")
    }
}

impl State {
    /// Whether the peer could be reached. It is `FI_EAGAIN` until that is known.
    #[inline]
    pub(super) fn reach(&mut self, address: u64) -> Result<farside::Result<()>> {
        if let Some(Some(_)) = self.peers.by_address.get(address as usize) {
            Ok(Ok(()))
        } else {
            self.connect(address)
        }
    }

    #[cold]
    fn connect(&mut self, address: u64) -> Result<farside::Result<()>> {
        let name = self.bindings.addresses.as_ref().ok_or(FI_ENOAV)?.name(address)?;
        let peers = &mut self.peers;
        match peers.by_name.get(&name) {
            Some(Peer::Dialled(link) | Peer::Accepted(link)) => {
                let from = peers.from_itself.as_ref().filter(|_| name == peers.own).unwrap_or(link);
                let (routes, index) = (&mut peers.by_address, address as usize);
                routes.resize(routes.len().max(index + 1), None);
                routes[index] = Some(Route { to: link.clone(), from: from.clone() });
                return Ok(Ok(()));
            }
            Some(Peer::Unreachable(error)) => {
                let error = error.clone();
                peers.by_name.remove(&name);
                return Ok(Err(error));
            }
            Some(Peer::Dialling) => {}
            None => {
                peers.by_name.insert(name, Peer::Dialling);
                self.dial(Dial { name, failed: 0 });
            }
        }
        Err(FI_EAGAIN)
    }

    fn dial(&self, dial: Dial) {
        let data = [&dial.name.id.to_le_bytes()[..], &self.peers.own.to_bytes()].concat();
        let address = self.domain.host.routes(&dial.name)[dial.failed];
        self.track(self.worker.start_connect(address, &data), |state, link| {
            state.on_dialled(dial, link)
        });
    }

    fn on_dialled(&mut self, Dial { name, failed }: Dial, link: farside::Result<Link>) {
        let is_dialling = matches!(self.peers.by_name.get(&name), Some(Peer::Dialling));
        let peer = match link {
            Ok(link) => {
                tracing::info!("connected to {name} over {}", link.transport());
                if !is_dialling {
                    self.peers.by_address.clear();
                }
                Peer::Dialled(link)
            }
            Err(_) if !is_dialling => return,
            Err(error)
                if error.kind() == ErrorKind::Rejected && error.to_string().ends_with(CROSSED) =>
            {
                return self.dial(Dial { name, failed });
            }
            Err(_) if failed + 1 < self.domain.host.routes(&name).len() => {
                return self.dial(Dial { name, failed: failed + 1 });
            }
            Err(error) => Peer::Unreachable(error),
        };
        self.peers.by_name.insert(name, peer);
    }

    pub(super) fn on_caller(&mut self, incoming: Incoming) {
        let peers = &mut self.peers;
        let data = incoming.data().split_first_chunk();
        let data =
            data.and_then(|(id, name)| Some((u64::from_le_bytes(*id), Name::from_bytes(name)?)));
        let Some((_, name)) = data.filter(|(id, _)| [0, peers.own.id].contains(id)) else {
            return incoming.reject("another libfabric endpoint listens there");
        };
        let is_known = match peers.by_name.get(&name) {
            _ if name == peers.own => true,
            Some(Peer::Dialling) if peers.own.id > name.id => return incoming.reject(CROSSED),
            Some(Peer::Dialled(link)) if link.check().is_ok() => return incoming.reject(CROSSED),
            Some(Peer::Accepted(link)) => link.check().is_ok(),
            _ => false,
        };
        match self.worker.accept(incoming) {
            Err(error) => tracing::warn!("cannot accept {name}: {error}"),
            Ok(link) if name == peers.own => peers.others.extend(peers.from_itself.replace(link)),
            Ok(link) if is_known => peers.others.push(link),
            Ok(link) => {
                tracing::info!("accepted {name} over {}", link.transport());
                if let Some(Peer::Dialled(_) | Peer::Accepted(_)) =
                    peers.by_name.insert(name, Peer::Accepted(link))
                {
                    peers.by_address.clear();
                }
            }
        }
    }
}
