//! Finds the machine's RDMA devices, and says why there are none.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use crate::sys::{self, Handle, Verbs};
use crate::{Context, Error, ErrorKind, NodeType, Result, TransportType};

/// Every RDMA device of this machine, by name. Without RDMA the list is empty, and
/// [`availability`] says why.
///
/// A device that the kernel has but libibverbs cannot reach is listed too; opening it gives the reason.
pub fn devices() -> Vec<Device> {
    let listed = List::get();
    let mut devices = listed.as_ref().map(List::devices).unwrap_or_default();
    for entry in fs::read_dir(class_folder()).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if devices.iter().all(|device| device.name != name) {
            let reason = listed.as_ref().err().cloned();
            let reason = reason.unwrap_or_else(|| unlisted(&name));
            devices.push(Device::from_sysfs(name, entry.path(), reason));
        }
    }
    devices.sort_by(|a, b| a.name.cmp(&b.name));
    devices
}

/// Succeeds if libibverbs loads and offers a device. Otherwise the error says what is missing.
pub fn availability() -> Result<()> {
    if List::get()?.len > 0 {
        return Ok(());
    }
    match devices().first() {
        Some(device) => device.open().map(drop),
        None => Err(Error::new(
            ErrorKind::Unavailable,
            "this machine has no RDMA device (load the adapter's driver, or add a software one \
             with \"rdma link add rxe0 type rxe netdev eth0\")",
        )),
    }
}

fn class_folder() -> PathBuf {
    // SAFETY: the call has no preconditions, and gives null or a C string that is never freed.
    let root = Verbs::get().ok().and_then(|verbs| unsafe {
        let root = (verbs.ibv_get_sysfs_path)();
        (!root.is_null()).then(|| OsStr::from_bytes(CStr::from_ptr(root).to_bytes()))
    });
    Path::new(root.unwrap_or("/sys".as_ref())).join("class/infiniband")
}

/// The error number, if the process cannot open as many files at once as listing devices does.
fn lack_of_descriptors() -> Option<i32> {
    let opened = [(); 4].map(|()| fs::File::open("/"));
    let mut errors = opened.iter().filter_map(|file| file.as_ref().err()?.raw_os_error());
    errors.find(|&errno| matches!(errno, libc::EMFILE | libc::ENFILE))
}

fn unlisted(name: &str) -> Error {
    if let Some(errno) = lack_of_descriptors() {
        return Error::os(format_args!("open {name}"), errno);
    }
    let text = format!(
        "cannot open {name}: the kernel has it but libibverbs does not offer it (install its \
         provider, as in ibverbs-providers; load ib_uverbs; in a container, pass /dev/infiniband)"
    );
    Error::new(ErrorKind::Unavailable, text)
}

/// The array from `ibv_get_device_list`, which keeps its devices valid.
#[derive(Debug)]
struct List {
    verbs: &'static Verbs,
    array: Handle<*mut sys::ibv_device>,
    len: usize,
}

impl List {
    fn get() -> Result<Arc<Self>> {
        let verbs = Verbs::get()?;
        let mut len = 0;
        // SAFETY: `len` is writable.
        let listed = sys::created(unsafe { (verbs.ibv_get_device_list)(&raw mut len) });
        // libibverbs takes a lack of descriptors for a kernel without RDMA.
        match listed.map_err(|errno| lack_of_descriptors().unwrap_or(errno)) {
            Ok(array) => {
                let len = usize::try_from(len).unwrap_or(0);
                Ok(Arc::new(Self { verbs, array, len }))
            }
            Err(libc::ENOSYS) => Err(Error::explained(
                ErrorKind::Unavailable,
                libc::ENOSYS,
                "the kernel has no RDMA support loaded (try \"modprobe ib_uverbs\")".into(),
            )),
            Err(errno) => Err(Error::os("list RDMA devices", errno)),
        }
    }

    fn device(&self, index: usize) -> *mut sys::ibv_device {
        assert!(index < self.len);
        // SAFETY: the array has `len` entries.
        unsafe { *self.array.as_ptr().add(index) }
    }

    fn devices(self: &Arc<Self>) -> Vec<Device> {
        let describe = |index| {
            let pointer = self.device(index);
            // SAFETY: the list keeps the device valid, and its fields never change.
            let (raw, guid) = unsafe { (&*pointer, (self.verbs.ibv_get_device_guid)(pointer)) };
            Device {
                name: sys::text(&raw.name),
                guid: Guid(u64::from_be(guid)),
                node_type: NodeType::from_code(raw.node_type),
                transport: TransportType::from_code(raw.transport_type),
                folder: sys::text(&raw.ibdev_path).into(),
                node: Some(Path::new("/dev/infiniband").join(sys::text(&raw.dev_name))),
                entry: Ok((self.clone(), index)),
            }
        };
        (0..self.len).map(describe).collect()
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the array came from `ibv_get_device_list`, and no `Device` refers to it now.
        unsafe { (self.verbs.ibv_free_device_list)(self.array.as_ptr()) }
    }
}

/// An RDMA device, as [`devices`] found it.
#[derive(Clone, Debug)]
pub struct Device {
    name: String,
    guid: Guid,
    node_type: NodeType,
    transport: TransportType,
    folder: PathBuf,
    node: Option<PathBuf>,
    entry: Result<(Arc<List>, usize)>,
}

impl Device {
    fn from_sysfs(name: String, folder: PathBuf, reason: Error) -> Self {
        let read = |file| fs::read_to_string(folder.join(file)).unwrap_or_default();
        let guid = u64::from_str_radix(&read("node_guid").trim().replace(':', ""), 16);
        let node_type = read("node_type").split(':').next().map(str::parse);
        Self {
            name,
            guid: Guid(guid.unwrap_or(0)),
            node_type: NodeType::from_code(node_type.and_then(Result::ok).unwrap_or(-1)),
            transport: TransportType::UNKNOWN,
            folder,
            node: None,
            entry: Err(reason),
        }
    }

    /// The device with exactly this name. The error lists those that exist.
    pub fn named(name: &str) -> Result<Self> {
        let all = devices();
        if let Some(device) = all.iter().find(|device| device.name == name) {
            return Ok(device.clone());
        }
        if all.is_empty() {
            availability()?;
        }
        let names: Vec<_> = all.iter().map(Self::name).collect();
        let names = names.join(", ");
        let text = format!("no RDMA device is named {name:?} (this machine has {names})");
        Err(Error::new(ErrorKind::NotFound, text))
    }

    /// The kernel's name for it, as in `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its node GUID.
    pub fn guid(&self) -> Guid {
        self.guid
    }

    /// What kind of node it is.
    pub fn node_type(&self) -> NodeType {
        self.node_type
    }

    /// The protocol that it speaks.
    pub fn transport(&self) -> TransportType {
        self.transport
    }

    /// The NUMA node that it is attached to, if the kernel knows one.
    pub fn numa_node(&self) -> Option<u32> {
        let text = fs::read_to_string(self.folder.join("device/numa_node")).ok()?;
        text.trim().parse().ok()
    }

    /// The CPUs that are nearest to it. Empty if the kernel does not say.
    pub fn local_cpus(&self) -> Vec<usize> {
        let text = fs::read_to_string(self.folder.join("device/local_cpulist")).unwrap_or_default();
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
        };
        text.trim().split(',').filter_map(range).flatten().map(usize::from).collect()
    }

    /// The way to it on PCIe: the root complex, each bridge, and its own address, as in
    /// `["pci0000:00", "0000:00:01.0", "0000:01:00.0"]`. Empty for a device that is not on PCIe.
    pub fn pci_path(&self) -> Vec<String> {
        let path = fs::canonicalize(self.folder.join("device")).unwrap_or_default();
        let parts = path.iter().map(|part| part.to_string_lossy().into_owned());
        let from_root = parts.skip_while(|part| !(part.starts_with("pci") && part.contains(':')));
        from_root.take_while(|part| part.contains(':')).collect()
    }

    /// The file that opening it needs access to, as in `/dev/infiniband/uverbs0`.
    pub fn device_node(&self) -> Option<&Path> {
        self.node.as_deref()
    }

    /// Succeeds if this crate's queue pairs can work on it. Otherwise the error says why not.
    pub fn check_supported(&self) -> Result<()> {
        let reason = match self.transport {
            TransportType::IWARP => {
                "it is an iWARP device, whose queue pairs cannot be connected apart from RDMA-CM"
            }
            TransportType::USNIC | TransportType::USNIC_UDP => {
                "it is a usNIC device, which has no reliable connections"
            }
            TransportType::UNSPECIFIED => {
                "it has a transport of its own, as EFA does, with no reliable connections"
            }
            _ => return Ok(()),
        };
        let text = format!("cannot use {}: {reason}", self.name);
        Err(Error::new(ErrorKind::Unsupported, text))
    }

    /// Opens it. Each call gives a context of its own.
    pub fn open(&self) -> Result<Context> {
        let (list, index) = self.entry.as_ref().map_err(Error::clone)?;
        crate::fork_safety()?;
        // SAFETY: the list keeps the device valid.
        let opened = sys::created(unsafe { (list.verbs.ibv_open_device)(list.device(*index)) });
        let raw = opened.map_err(|errno| {
            let error = Error::os(format_args!("open {}", self.name), errno);
            let node = self.node.clone().unwrap_or_default();
            let node = node.display();
            match errno {
                libc::EACCES | libc::EPERM => error.advise(format_args!(
                    "give this user read and write access to {node}; in Docker, pass \"--device {node}\""
                )),
                libc::ENOENT => error.advise(format_args!(
                    "{node} is missing; in a container, pass /dev/infiniband"
                )),
                _ => error,
            }
        })?;
        Context::adopt(list.verbs, raw, self.clone())
    }

    pub(crate) fn sysfs_folder(&self) -> &Path {
        &self.folder
    }
}

/// A globally unique identifier. It displays as `0002:c903:0001:2345`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Guid(pub u64);

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d] = [48, 32, 16, 0].map(|shift| (self.0 >> shift) as u16);
        write!(f, "{a:04x}:{b:04x}:{c:04x}:{d:04x}")
    }
}

impl fmt::Debug for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
