//! The structures of `<infiniband/verbs.h>`. C enums are plain integers, since a newer library may
//! send any value.

use std::ffi::c_void;

pub type PollCq = unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32;
pub type NotifyCq = unsafe extern "C" fn(*mut ibv_cq, i32) -> i32;
pub type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> i32;
pub type AllocMw = unsafe extern "C" fn(*mut ibv_pd, u32) -> *mut ibv_mw;
pub type DeallocMw = unsafe extern "C" fn(*mut ibv_mw) -> i32;
pub type QueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> i32;

#[repr(C, align(8))]
#[derive(Clone, Copy)]
pub struct ibv_gid(pub [u8; 16]);

/// The union `ibv_send_wr.wr`.
#[repr(C)]
#[derive(Clone, Copy)]
pub union Target {
    pub rdma: RdmaTarget,
    pub atomic: AtomicTarget,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RdmaTarget {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct AtomicTarget {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

structures! {
    struct ibv_device {
        _ops: [usize; 2],
        node_type: i32,
        transport_type: i32,
        name: [u8; 64],
        dev_name: [u8; 64],
        dev_path: [u8; 256],
        ibdev_path: [u8; 256],
    }
    struct ibv_context_ops {
        _before_windows: [usize; 7],
        alloc_mw: Option<AllocMw>,
        _bind_mw: usize,
        dealloc_mw: Option<DeallocMw>,
        _before_poll: usize,
        poll_cq: Option<PollCq>,
        req_notify_cq: Option<NotifyCq>,
        _before_srq: [usize; 7],
        post_srq_recv: Option<Post<ibv_srq, ibv_recv_wr>>,
        _before_send: [usize; 4],
        post_send: Option<Post<ibv_qp, ibv_send_wr>>,
        post_recv: Option<Post<ibv_qp, ibv_recv_wr>>,
        _rest: [usize; 5],
    }
    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: i32,
        async_fd: i32,
        num_comp_vectors: i32,
        mutex: libc::pthread_mutex_t,
        abi_compat: usize,
    }
    // Newer headers add operations at the front, so only distances from `context` are fixed.
    struct verbs_context [partial] {
        _query_port: Option<QueryPort>,
        _others: [usize; 38],
        _sz: usize,
        _context: ibv_context,
    }
    struct ibv_device_attr {
        fw_ver: [u8; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: i32,
        max_qp_wr: i32,
        device_cap_flags: u32,
        max_sge: i32,
        max_sge_rd: i32,
        max_cq: i32,
        max_cqe: i32,
        max_mr: i32,
        max_pd: i32,
        max_qp_rd_atom: i32,
        max_ee_rd_atom: i32,
        max_res_rd_atom: i32,
        max_qp_init_rd_atom: i32,
        max_ee_init_rd_atom: i32,
        atomic_cap: u32,
        _other_limits: [i32; 11],
        max_srq: i32,
        max_srq_wr: i32,
        max_srq_sge: i32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    // Older headers end before `active_speed_ex`.
    struct ibv_port_attr [partial] {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: i32,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
        active_speed_ex as "_newer": u32,
    }
    struct ibv_gid_entry {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }
    struct ibv_async_event {
        element: Element,
        event_type: u32,
    }
    struct ibv_pd {
        context: *mut ibv_context,
        handle: u32,
    }
    struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    struct ibv_mw [partial] {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        rkey: u32,
    }
    struct ibv_mw_bind_info {
        mr: *mut ibv_mr,
        addr: u64,
        length: u64,
        mw_access_flags: u32,
    }
    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: i32,
        refcnt: i32,
    }
    struct ibv_cq [partial] {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: usize,
        handle: u32,
        cqe: i32,
    }
    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }
    struct ibv_srq [partial] {
        context: *mut ibv_context,
    }
    struct ibv_srq_init_attr {
        srq_context: usize,
        max_wr as "attr.max_wr": u32,
        max_sge as "attr.max_sge": u32,
        srq_limit as "attr.srq_limit": u32,
    }
    struct ibv_qp [partial] {
        context: *mut ibv_context,
        qp_context: usize,
        pd: *mut ibv_pd,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        handle: u32,
        qp_num: u32,
    }
    struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    struct ibv_qp_init_attr {
        qp_context: usize,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: i32,
    }
    struct ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    struct ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
    struct ibv_qp_attr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }
    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: i32,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: Target,
        _qp_type: u32,
        mw as "bind_mw.mw": *mut ibv_mw,
        mw_rkey as "bind_mw.rkey": u32,
        bind_info as "bind_mw.bind_info": ibv_mw_bind_info,
    }
    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: i32,
    }
}

/// The union `ibv_async_event.element`.
#[repr(C)]
#[derive(Clone, Copy)]
pub union Element {
    pub cq: *mut ibv_cq,
    pub qp: *mut ibv_qp,
    pub port_num: i32,
}
