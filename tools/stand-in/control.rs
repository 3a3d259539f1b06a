//! The stand-in's controls, for tests in Rust. `control.c` says what each does.

#![allow(dead_code, unsafe_code, reason = "each test uses a part, and all calls go to C")]

use std::ffi::{CStr, CString, c_char, c_void};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    Up,
    Down,
    Dropping,
    Failed,
}

fn find(name: &CStr) -> *mut c_void {
    // SAFETY: both names are C strings, and the library's initialisers have no preconditions.
    let found = unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
        if library.is_null() { library } else { libc::dlsym(library, name.as_ptr()) }
    };
    assert!(!found.is_null(), "run this test under tools/stand-in/run");
    found
}

macro_rules! call {
    ($name:literal($($argument:expr => $type:ty),*) -> $result:ty) => {{
        type Call = unsafe extern "C" fn($($type),*) -> $result;
        // SAFETY: the signature is the one in `control.c`, and strings outlive the call.
        unsafe { std::mem::transmute::<*mut c_void, Call>(find($name))($($argument),*) }
    }};
}

fn text(text: &str) -> CString {
    CString::new(text).unwrap()
}

pub fn count(device: &str, name: &str) -> u64 {
    let (device, name) = (text(device), text(name));
    call!(c"stand_in_count"(device.as_ptr() => *const c_char, name.as_ptr() => *const c_char) -> u64)
}

/// A count over all devices.
pub fn total(name: &str) -> u64 {
    let name = text(name);
    call!(c"stand_in_count"(std::ptr::null() => *const c_char, name.as_ptr() => *const c_char) -> u64)
}

pub fn set_port(device: &str, state: PortState) {
    let device = text(device);
    call!(c"stand_in_set_port"(device.as_ptr() => *const c_char, state as i32 => i32) -> ())
}

pub fn set_rate(device: &str, bytes_a_second: u64) {
    let device = text(device);
    call!(c"stand_in_set_rate"(device.as_ptr() => *const c_char, bytes_a_second => u64) -> ())
}

pub fn set_manual(on: bool) {
    call!(c"stand_in_set_manual"(on => bool) -> ())
}

pub fn step(choice: u64) -> bool {
    call!(c"stand_in_step"(choice => u64) -> bool)
}

pub fn fail_deregistration(count: u32) {
    call!(c"stand_in_fail_deregistration"(count => u32) -> ())
}
