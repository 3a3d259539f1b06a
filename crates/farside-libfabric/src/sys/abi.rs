//! libfabric's structures, under their C names, as far as the provider uses them.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

use libc::iovec;

/// An entry of a table of operations.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Function(pub *const ());

// SAFETY: it is the address of code.
unsafe impl Sync for Function {}

/// Declares structures and lists their members, so that none can escape the check against the
/// headers.
///
/// `[prefix]` marks one that libfabric may have made longer. `as "a"` gives a member's name in C.
macro_rules! structures {
    ($(struct $name:ident $([$prefix:ident])? { $($field:ident $(as $path:literal)?: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is an integer, a raw pointer or an aggregate of those.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// C expressions, each with the value that these declarations assume.
        #[cfg(test)]
        pub fn assumptions() -> Vec<(String, i64)> {
            let mut all = Vec::new();
            $(
                let (name, size) = (stringify!($name), size_of::<$name>());
                let relation = if stringify!($($prefix)?).is_empty() { "==" } else { ">=" };
                all.push((format!("sizeof(struct {name}) {relation} {size}"), 1));
                $(
                    let path = [$($path,)? stringify!($field)][0];
                    let offset = std::mem::offset_of!($name, $field) as i64;
                    all.push((format!("offsetof(struct {name}, {path})"), offset));
                    all.push((format!("sizeof(((struct {name} *)0)->{path})"), size_of::<$type>() as i64));
                )*
            )*
            all
        }
    };
}

structures! {
    struct fi_provider {
        version: u32, fi_version: u32, context: [usize; 4], name: *const c_char, getinfo: Function,
        fabric: Function, cleanup: Function,
    }
    struct fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize,
        dest_addrlen: usize, src_addr: *mut u8, dest_addr: *mut u8, handle: *mut fid,
        tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr, nic: *mut c_void,
    }
    struct fi_tx_attr [prefix] {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize,
        size: usize, iov_limit: usize, rma_iov_limit: usize,
    }
    struct fi_rx_attr [prefix] {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize, iov_limit: usize,
    }
    struct fi_ep_attr [prefix] {
        kind as "type": c_int, protocol: u32, protocol_version: u32, max_msg_size: usize,
        msg_prefix_size: usize, max_order_raw_size: usize, max_order_war_size: usize,
        max_order_waw_size: usize, mem_tag_format: u64, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        auth_key_size: usize,
    }
    struct fi_domain_attr [prefix] {
        domain: *mut fid, name: *mut c_char, threading: c_int, control_progress: c_int,
        data_progress: c_int, resource_mgmt: c_int, av_type: c_int, mr_mode: c_int,
        mr_key_size: usize, cq_data_size: usize, cq_cnt: usize, ep_cnt: usize, tx_ctx_cnt: usize,
        rx_ctx_cnt: usize, max_ep_tx_ctx: usize, max_ep_rx_ctx: usize, max_ep_stx_ctx: usize,
        max_ep_srx_ctx: usize, cntr_cnt: usize, mr_iov_limit: usize, caps: u64, mode: u64,
        auth_key: *mut u8, auth_key_size: usize, max_err_data: usize, mr_cnt: usize,
    }
    struct fi_fabric_attr [prefix] { fabric: *mut fid, name: *mut c_char, }

    struct fid { fclass: usize, context: usize, ops: *const fi_ops, }
    struct fid_fabric { fid: fid, ops: *const fi_ops_fabric, api_version: u32, }
    struct fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr, }
    struct fid_av { fid: fid, ops: *const fi_ops_av, }
    struct fid_mr { fid: fid, mem_desc: usize, key: u64, }
    struct fid_eq { fid: fid, ops: *const fi_ops_eq, }
    struct fid_cq { fid: fid, ops: *const fi_ops_cq, }
    struct fid_cntr { fid: fid, ops: *const fi_ops_cntr, }
    struct fid_ep {
        fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm, msg: *const fi_ops_msg,
        rma: *const fi_ops_rma, tagged: *const fi_ops_tagged, atomic: *const fi_ops_atomic,
        collective: *const fi_ops_collective,
    }

    struct fi_av_attr [prefix] {
        kind as "type": c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize,
        name: *const c_char, map_addr: usize, flags: u64,
    }
    struct fi_cq_attr [prefix] { size: usize, flags: u64, format: c_int, wait_obj: c_int, }
    struct fi_cntr_attr [prefix] { events: c_int, wait_obj: c_int, }
    struct fi_mr_attr [prefix] {
        mr_iov: *const iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64,
        context: usize, auth_key_size: usize, auth_key: *mut u8, iface: c_int,
    }
    struct fi_atomic_attr { count: usize, size: usize, }
    struct fi_cq_tagged_entry {
        op_context: usize, flags: u64, len: usize, buf: usize, data: u64, tag: u64,
    }
    struct fi_cq_err_entry [prefix] {
        op_context: usize, flags: u64, len: usize, buf: usize, data: u64, tag: u64, olen: usize,
        err: c_int, prov_errno: c_int, err_data: *mut c_char, err_data_size: usize,
    }

    struct fi_msg {
        msg_iov: *const iovec, desc: usize, iov_count: usize, addr: u64, context: usize, data: u64,
    }
    struct fi_msg_tagged {
        msg_iov: *const iovec, desc: usize, iov_count: usize, addr: u64, tag: u64, ignore: u64,
        context: usize, data: u64,
    }
    struct fi_ioc { addr: *mut u8, count: usize, }
    struct fi_rma_iov { addr: u64, len: usize, key: u64, }
    struct fi_rma_ioc { addr: u64, count: usize, key: u64, }
    struct fi_msg_rma {
        msg_iov: *const iovec, desc: usize, iov_count: usize, addr: u64, rma_iov: *const fi_rma_iov,
        rma_iov_count: usize, context: usize, data: u64,
    }
    struct fi_msg_atomic {
        msg_iov: *const fi_ioc, desc: usize, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_ioc, rma_iov_count: usize, datatype: c_int, op: c_int,
        context: usize, data: u64,
    }

    struct fi_ops [prefix] {
        size: usize, close: Function, bind: Function, control: Function, ops_open: Function,
    }
    struct fi_ops_fabric [prefix] {
        size: usize, domain: Function, passive_ep: Function, eq_open: Function, wait_open: Function,
        trywait: Function,
    }
    struct fi_ops_domain [prefix] {
        size: usize, av_open: Function, cq_open: Function, endpoint: Function,
        scalable_ep: Function, cntr_open: Function, poll_open: Function, stx_ctx: Function,
        srx_ctx: Function, query_atomic: Function, query_collective: Function,
    }
    struct fi_ops_mr [prefix] { size: usize, reg: Function, regv: Function, regattr: Function, }
    struct fi_ops_av [prefix] {
        size: usize, insert: Function, insertsvc: Function, insertsym: Function, remove: Function,
        lookup: Function, straddr: Function,
    }
    struct fi_ops_eq [prefix] {
        size: usize, read: Function, readerr: Function, write: Function, sread: Function,
        strerror: Function,
    }
    struct fi_ops_cq [prefix] {
        size: usize, read: Function, readfrom: Function, readerr: Function, sread: Function,
        sreadfrom: Function, signal: Function, strerror: Function,
    }
    struct fi_ops_cntr [prefix] {
        size: usize, read: Function, readerr: Function, add: Function, set: Function,
        wait: Function, adderr: Function, seterr: Function,
    }
    struct fi_ops_ep [prefix] {
        size: usize, cancel: Function, getopt: Function, setopt: Function, tx_ctx: Function,
        rx_ctx: Function, rx_size_left: Function, tx_size_left: Function,
    }
    struct fi_ops_cm [prefix] {
        size: usize, setname: Function, getname: Function, getpeer: Function, connect: Function,
        listen: Function, accept: Function, reject: Function, shutdown: Function,
    }
    struct fi_ops_msg {
        size: usize, recv: Function, recvv: Function, recvmsg: Function, send: Function,
        sendv: Function, sendmsg: Function, inject: Function, senddata: Function,
        injectdata: Function,
    }
    struct fi_ops_tagged {
        size: usize, recv: Function, recvv: Function, recvmsg: Function, send: Function,
        sendv: Function, sendmsg: Function, inject: Function, senddata: Function,
        injectdata: Function,
    }
    struct fi_ops_rma {
        size: usize, read: Function, readv: Function, readmsg: Function, write: Function,
        writev: Function, writemsg: Function, inject: Function, writedata: Function,
        injectdata: Function,
    }
    struct fi_ops_atomic {
        size: usize, write: Function, writev: Function, writemsg: Function, inject: Function,
        readwrite: Function, readwritev: Function, readwritemsg: Function, compwrite: Function,
        compwritev: Function, compwritemsg: Function, writevalid: Function,
        readwritevalid: Function, compwritevalid: Function,
    }
    struct fi_ops_collective [prefix] {
        size: usize, barrier: Function, broadcast: Function, alltoall: Function,
        allreduce: Function, allgather: Function, reduce_scatter: Function, reduce: Function,
        scatter: Function, gather: Function, msg: Function,
    }
}
