//! One rank of a test, and its lines to the others, which do not go through the library.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use farside::{Config, Context, Endpoint, Key, Listener, Mode, Transport, Worker};

use super::{eventually, place};

/// What a rank is given. Rank 0 has a line to each other rank.
pub struct Process {
    pub rank: usize,
    pub transport: Transport,
    folder: PathBuf,
    peers: Vec<Peer>,
}

/// The line to another rank.
pub struct Peer {
    rank: usize,
    line: TcpStream,
    orders: PathBuf,
}

impl Process {
    pub(super) fn join(rank: usize, ranks: usize, transport: Transport, folder: PathBuf) -> Self {
        let peer = |rank, line: TcpStream| {
            line.set_nodelay(true).unwrap();
            Peer { rank, line, orders: folder.join(format!("signal-{rank}")) }
        };
        let mut peers = Vec::new();
        if rank == 0 {
            let listener = TcpListener::bind((place::ipv4(), 0)).unwrap();
            place::publish(&folder.join("address"), &listener.local_addr().unwrap().to_string());
            for line in listener.incoming().take(ranks - 1) {
                let mut other = peer(0, line.unwrap());
                other.rank = other.hear_number() as usize;
                peers.push(peer(other.rank, other.line));
            }
        } else {
            let address = place::await_published(&folder.join("address"));
            peers.push(peer(0, TcpStream::connect(address).unwrap()));
            peers[0].tell_number(rank as u64);
        }
        Self { rank, transport, folder, peers }
    }

    /// The line to rank 0 or, from there, to any other.
    pub fn peer(&self, rank: usize) -> &Peer {
        self.peers.iter().find(|peer| peer.rank == rank).expect("only rank 0 has a line to all")
    }

    /// Waits until every rank has come here.
    #[track_caller]
    pub fn barrier(&self) {
        if self.rank == 0 {
            self.peers.iter().for_each(|peer| drop(peer.hear()));
        }
        self.peers.iter().for_each(|peer| peer.tell(&[]));
        if self.rank != 0 {
            self.peers[0].hear();
        }
    }

    /// Ends this rank with success, whatever its other threads are doing.
    pub fn finish(&self) -> ! {
        std::process::exit(super::supervisor::PLAYED)
    }

    /// A folder that all ranks share, and that goes with the test.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// An address of this host that the other ranks reach, on every transport.
    pub fn ip(&self) -> IpAddr {
        place::ipv4()
    }

    pub fn ipv6(&self) -> IpAddr {
        place::ipv6()
    }

    /// A context with the test's settings, which allow only its transport.
    pub fn context(&self) -> Context {
        self.context_with(&[])
    }

    pub fn context_with(&self, settings: &[(&str, &str)]) -> Context {
        let mut config = Config::from_env().unwrap();
        settings.iter().for_each(|(name, value)| config.set(name, value).unwrap());
        Context::with_config(config).unwrap()
    }

    /// Listens, and tells the address to all whom this rank has a line to.
    pub fn listen<M: Mode>(&self, worker: &Worker<M>) -> Listener<M> {
        let listener = worker.listen(SocketAddr::new(self.ip(), 0)).unwrap();
        self.peers.iter().for_each(|peer| peer.tell_text(listener.local_addr()));
        listener
    }

    /// Connects to where rank 0 has [listened](Self::listen).
    pub fn connect<M: Mode>(&self, worker: &Worker<M>) -> Endpoint<M> {
        worker.connect(self.peer(0).hear_text()).unwrap()
    }
}

impl Peer {
    pub fn tell(&self, bytes: &[u8]) {
        // A rank that has gone is noticed by whoever waits for it.
        _ = (&self.line).write_all(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat());
    }

    /// Sleeps, outside the library, until the peer tells something.
    #[track_caller]
    pub fn hear(&self) -> Vec<u8> {
        let Ok(bytes) = self.try_hear() else { panic!("rank {} has gone", self.rank) };
        bytes
    }

    pub(super) fn try_hear(&self) -> io::Result<Vec<u8>> {
        let mut len = [0; 4];
        (&self.line).read_exact(&mut len)?;
        let mut bytes = vec![0; u32::from_le_bytes(len) as usize];
        (&self.line).read_exact(&mut bytes).map(|()| bytes)
    }

    pub fn tell_text(&self, text: impl ToString) {
        self.tell(text.to_string().as_bytes());
    }

    #[track_caller]
    pub fn hear_text(&self) -> String {
        String::from_utf8(self.hear()).unwrap()
    }

    pub fn tell_number(&self, number: u64) {
        self.tell_text(number);
    }

    #[track_caller]
    pub fn hear_number(&self) -> u64 {
        self.hear_text().parse().unwrap()
    }

    pub fn tell_key(&self, key: &Key) {
        self.tell(&key.to_bytes());
    }

    #[track_caller]
    pub fn hear_key(&self) -> Key {
        Key::from_bytes(&self.hear()).unwrap()
    }

    /// Waits until the peer has come to its own `sync`.
    #[track_caller]
    pub fn sync(&self) {
        self.tell(&[]);
        assert_eq!(self.hear(), [], "the ranks are out of step");
    }

    /// Returns once the peer is dead of SIGKILL, which then does not fail the test.
    pub fn kill(&self) {
        self.signal(libc::SIGKILL);
    }

    /// Returns once the peer stands still. On one host it need not be resumed or killed afterwards.
    pub fn stop(&self) {
        self.signal(libc::SIGSTOP);
    }

    pub fn resume(&self) {
        self.signal(libc::SIGCONT);
    }

    /// The peer may be on the other host, so its supervisor sends the signal.
    fn signal(&self, signal: i32) {
        place::publish(&self.orders, &signal.to_string());
        eventually("the signal is sent", || !self.orders.exists());
    }
}
