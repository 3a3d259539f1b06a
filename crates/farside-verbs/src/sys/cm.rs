//! The structures of `<rdma/rdma_cma.h>`.

use super::{ibv_context, ibv_gid};

structures! {
    struct rdma_event_channel {
        fd: i32,
    }
    struct rdma_cm_id [partial] {
        verbs: *mut ibv_context,
        channel: *mut rdma_event_channel,
        context: usize,
        qp: usize,
        source as "route.addr.src_storage": libc::sockaddr_storage,
        destination as "route.addr.dst_storage": libc::sockaddr_storage,
        sgid as "route.addr.addr.ibaddr.sgid": ibv_gid,
        dgid as "route.addr.addr.ibaddr.dgid": ibv_gid,
        pkey as "route.addr.addr.ibaddr.pkey": u16,
        _paths: [usize; 2],
        ps: u32,
        port_num: u8,
    }
    struct rdma_conn_param {
        private_data: *const u8,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }
    struct rdma_cm_event [partial] {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: u32,
        status: i32,
        conn as "param.conn": rdma_conn_param,
    }
}
