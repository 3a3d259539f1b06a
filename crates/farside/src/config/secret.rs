//! The secret that peers must share, and the file that holds it.
//!
//! The secret is the file's bytes without a byte-order mark or surrounding white space, so a file
//! and a variable with the same text agree. That is version 1, and will not change. A file that
//! farside makes starts with `farside-secret-v1:`; any other number there is refused.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{env, fmt};

use rustix::fs::{AtFlags, CWD, RenameFlags};

use super::file::read_small;
use super::{Config, invalid};
use crate::error::Result;

const MARK: &str = "farside-secret-v";
const OTHER_WAYS: &str = "set FARSIDE_SECRET, or name a file with FARSIDE_SECRET_FILE";

/// The key with which a handshake proves that both sides share a secret.
#[derive(Clone)]
pub(crate) struct Secret {
    key: [u8; 32],
    file: Option<PathBuf>,
    /// Such a file gives another key than the same text does in UTF-8.
    looks_like_utf16: bool,
}

impl Secret {
    fn new(bytes: &[u8], file: Option<PathBuf>) -> Result<Self, &'static str> {
        let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
        let bytes = bytes.trim_ascii();
        if bytes.is_empty() {
            return Err("it is empty (put a secret in it, or remove it)");
        }
        if (bytes.strip_prefix(MARK.as_bytes())).is_some_and(|rest| !rest.starts_with(b"1:")) {
            return Err("it was made by a later farside (upgrade this one)");
        }
        let key = blake3::derive_key("farside shared secret, version 1", bytes);
        Ok(Self { key, file, looks_like_utf16: looks_like_utf16(bytes) })
    }

    pub(crate) fn key(&self) -> &[u8; 32] {
        &self.key
    }

    /// What to do about a peer that has another secret.
    pub(crate) fn remedy(&self) -> String {
        match &self.file {
            Some(file) if self.looks_like_utf16 => format!(
                "{} is saved as UTF-16, and its bytes are the secret: save it as UTF-8 on every side",
                file.display()
            ),
            Some(file) => format!(
                "copy {} to the other side, or give both the same FARSIDE_SECRET",
                file.display()
            ),
            None => "give both sides the same FARSIDE_SECRET".into(),
        }
    }
}

/// By its byte-order mark, or by the zeros of plain letters.
fn looks_like_utf16(bytes: &[u8]) -> bool {
    let zeros = bytes.iter().filter(|&&byte| byte == 0).count();
    matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) || 3 * zeros >= bytes.len()
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Secret");
        fields.field("file", &self.file).finish_non_exhaustive()
    }
}

impl Config {
    /// The file from which the shared secret is read, which is made now if it is the default one
    /// and missing. `None` if the secret is given directly, or authentication is off.
    ///
    /// Fails if the secret cannot be had, as connecting would.
    pub fn secret_file(&self) -> Result<Option<PathBuf>> {
        Ok(self.secret()?.and_then(|secret| secret.file))
    }

    /// Whether [`secret`](Self::secret) reads a file, and so may block.
    pub(crate) fn has_secret_in_file(&self) -> bool {
        self.auth && self.secret.is_none()
    }

    /// `None` if authentication is off.
    pub(crate) fn secret(&self) -> Result<Option<Secret>> {
        let secret = match (&self.secret, &self.secret_file) {
            _ if !self.auth => return Ok(None),
            (Some(text), _) => {
                Secret::new(text.as_bytes(), None).map_err(|why| self.refuse("secret", why))
            }
            // A named file that is missing is a slip or a missing mount. Making it would hide that.
            (None, Some(path)) => match read_small(path) {
                Ok(bytes) => Secret::new(&bytes, Some(path.clone()))
                    .map_err(|why| self.refuse("secret_file", why)),
                Err(cause) => {
                    let remedy =
                        "name a file that this user can read, with the same text on every host";
                    Err(self.refuse("secret_file", format!("{cause} ({remedy})")))
                }
            },
            (None, None) => read_or_make(&default_path()?),
        };
        secret.map(Some)
    }
}

fn default_path() -> Result<PathBuf> {
    let absolute = |path: &PathBuf| path.is_absolute();
    let named = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
    let home = || Some(env::home_dir().filter(absolute)?.join(".config"));
    let folder = named.filter(absolute).or_else(home).ok_or_else(|| {
        invalid(format!(
            "cannot find a place for the secret: this user has no home folder ({OTHER_WAYS})"
        ))
    })?;
    Ok(folder.join("farside/secret"))
}

pub(super) fn read_or_make(path: &Path) -> Result<Secret> {
    let name = path.display();
    let failed = |verb: &str, cause: io::Error| {
        invalid(format!("cannot {verb} the secret file {name}: {cause} ({OTHER_WAYS})"))
    };
    let bytes = match read_small(path) {
        Err(missing) if missing.kind() == io::ErrorKind::NotFound => {
            match make(path) {
                Ok(()) => tracing::info!("made the secret file {name}"),
                Err(lost) if lost.kind() == io::ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(failed("make", cause)),
            }
            read_small(path)
        }
        other => other,
    };
    let bytes = bytes.map_err(|cause| failed("read", cause))?;
    Secret::new(&bytes, Some(path.to_owned()))
        .map_err(|why| invalid(format!("cannot use the secret file {name}: {why}")))
}

/// Ranks race to do this. Each writes a whole file and then links it, so only one of them wins and
/// nobody reads half a secret.
fn make(path: &Path) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let text = format!("{MARK}1:{}\n", random_hex()?);
    let fill = |mut file: &File| file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);

    // A file with no name leaves nothing behind if the process is killed here.
    if let Ok(file) = options.clone().custom_flags(libc::O_TMPFILE).open(folder) {
        fill(&file)?;
        let source = format!("/proc/self/fd/{}", file.as_raw_fd());
        match rustix::fs::linkat(CWD, source, CWD, path, AtFlags::SYMLINK_FOLLOW) {
            Err(cause) if cause != rustix::io::Errno::EXIST => {}
            outcome => return Ok(outcome?),
        }
    }
    // NFS has no such files, and some other file systems have no links.
    let draft = folder.join(format!(".secret-{}", random_hex()?));
    let file = options.create_new(true).open(&draft)?;
    let outcome = fill(&file).and_then(|()| match fs::hard_link(&draft, path) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {
            rustix::fs::renameat_with(CWD, &draft, CWD, path, RenameFlags::NOREPLACE)
                .map_err(io::Error::from)
        }
        outcome => outcome,
    });
    let _ = fs::remove_file(&draft);
    outcome
}

fn random_hex() -> io::Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}
