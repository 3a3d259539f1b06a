//! Fuzz targets for what is read before a link exists: handshakes, keys, addresses and settings.

use std::fs::File;
use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use zerocopy::IntoBytes;

use super::assert_fit_for_a_terminal;
use crate::config::Config;
use crate::connect::agree_blocking;
use crate::connect::auth::authenticate;
use crate::error::ErrorKind;
use crate::memory::key::Key;
use crate::protocol::handshake::{Hello, Role};
use crate::resources::Resources;
use crate::sys::Fd;

/// The first byte chooses a role and settings, and the rest is all that the other end says.
pub fn handshake(input: &[u8]) {
    static LISTENER: LazyLock<TcpListener> =
        LazyLock::new(|| TcpListener::bind("127.0.0.1:0").unwrap());
    let Some((&choice, said)) = input.split_first() else { return };
    let (has_secret, says_hello) = (choice & 2 != 0, choice & 4 != 0);
    // A client that tried shared memory would call whatever socket the input names.
    let (role, transports) =
        if choice & 1 == 0 { (Role::Server, "shm,tcp") } else { (Role::Client, "tcp") };
    let mut config = Config::default();
    config.set("transports", transports).unwrap();
    config.set("secret", "known to one end only").unwrap();
    config.set("auth", &has_secret.to_string()).unwrap();

    let mut theirs = TcpStream::connect(LISTENER.local_addr().unwrap()).unwrap();
    let (ours, _) = LISTENER.accept().unwrap();
    // Sockets that linger would use up the ports.
    socket2::SockRef::from(&ours).set_linger(Some(Duration::ZERO)).unwrap();
    let hello = Hello::new(has_secret, [0; 32]);
    let hello = if says_hello { hello.as_bytes() } else { &[] };
    theirs.write_all(&[hello, &said[..said.len().min(16 << 10)]].concat()).unwrap();
    theirs.shutdown(Shutdown::Write).unwrap();

    let deadline = Instant::now() + Duration::from_secs(60);
    let outcome = authenticate(ours.as_fd(), role, &config, deadline).and_then(|()| {
        assert!(!has_secret, "a stranger was let in");
        agree_blocking(Resources::new(config)?, Fd::new(ours), role)
    });
    if let Err(error) = outcome {
        assert_ne!(error.kind(), ErrorKind::TimedOut, "it waited after the stream's end");
        assert_fit_for_a_terminal(&error);
    }
}

/// Bytes are either refused, or exactly the form of the key that they give.
pub fn key(input: &[u8]) {
    match Key::from_bytes(input) {
        Ok(key) => assert_eq!(key.to_bytes(), input),
        Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidKey),
    }
    // No fuzzer finds a checksum, so a true key is also damaged as the input says.
    let Some((&incarnation, rest)) = input.split_first_chunk() else { return };
    let Some((&id, &[place, flip, ..])) = rest.split_first_chunk() else { return };
    let key = Key { incarnation, id };
    let mut bytes = key.to_bytes();
    let place = usize::from(place) % bytes.len();
    bytes[place] ^= flip;
    assert_eq!(Key::from_bytes(&bytes).ok(), (flip == 0).then_some(key));
}

/// An address that is read prints as one that reads the same. Nothing is looked up.
pub fn address(input: &[u8]) {
    match crate::address::parse(&String::from_utf8_lossy(input)) {
        Ok(address) => assert_eq!(crate::address::parse(&address.to_string()).unwrap(), address),
        Err(error) => assert_fit_for_a_terminal(&error),
    }
}

/// The first byte chooses a setting for which the rest is a value, or makes the rest a whole file.
pub fn settings(input: &[u8]) {
    let Some((&choice, rest)) = input.split_first() else { return };
    let mut config = Config::default();
    let outcome = match config.settings().get(usize::from(choice)) {
        Some(setting) => config.set(setting.name(), &String::from_utf8_lossy(rest)),
        None => {
            let mut file = File::from(memfd_create("settings", MemfdFlags::CLOEXEC).unwrap());
            file.write_all(rest).unwrap();
            config.load(Path::new(&format!("/proc/self/fd/{}", file.as_raw_fd())))
        }
    };
    if let Err(error) = outcome {
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        assert_fit_for_a_terminal(&error);
    }
    for unknown in config.unknown() {
        assert!(!unknown.to_string().contains(char::is_control), "{unknown:?}");
    }
    // Whatever was taken must be fit to show.
    config.settings();
}
