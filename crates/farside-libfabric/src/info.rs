//! What the provider offers, and whether that meets a program's hints.

use std::ffi::CStr;

use crate::atomic;
use crate::sys::abi::{fi_domain_attr, fi_ep_attr, fi_rx_attr, fi_tx_attr};
use crate::sys::constants::*;

/// Of the provider, its one fabric and its one domain.
pub const NAME: &CStr = c"farside";
/// An injected message is copied once more than a sent one, and needs no completion.
pub const INJECT_SIZE: usize = 8192;

const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const MESSAGE_SIDES: u64 = FI_SEND | FI_RECV;
const MEMORY_SIDES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const CAPS: u64 =
    KINDS | MESSAGE_SIDES | MEMORY_SIDES | REACH | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_RMA_EVENT;
const TX_CAPS: u64 = KINDS | FI_SEND | FI_READ | FI_WRITE;
const RX_CAPS: u64 = CAPS & !(REACH | FI_SEND | FI_READ | FI_WRITE);

const ORDER: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;
/// The flags that a transmit operation may have, besides `FI_REMOTE_CQ_DATA`.
pub const TX_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_DELIVERY_COMPLETE
    | FI_MORE;

/// Queues grow as needed, but programs size their own by this.
const QUEUE_SIZE: usize = 4096;
/// Only memory and descriptors limit the number of objects.
const OBJECTS: usize = 1 << 16;

/// The parts of an `fi_info` that hold no pointers. In hints, zero means anything.
#[derive(Default)]
pub struct Info {
    pub caps: u64,
    pub address_format: u32,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub endpoint: fi_ep_attr,
    pub domain: fi_domain_attr,
}

/// The offer for `hints`, or the name of one that cannot be met.
pub fn offer(hints: &Info) -> Result<Info, &'static str> {
    let Info { tx, rx, endpoint, domain, .. } = hints;
    let within = |asked: u64, offered: u64| asked & !offered == 0;
    let longest = isize::MAX as usize;
    let ordered =
        [endpoint.max_order_raw_size, endpoint.max_order_war_size, endpoint.max_order_waw_size];
    let contexts =
        [endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt, domain.max_ep_tx_ctx, domain.max_ep_rx_ctx];
    let conditions = [
        ("caps", within(hints.caps | tx.caps | rx.caps | domain.caps, CAPS)),
        ("addr_format", hints.address_format == 0),
        ("ep_attr.type", [0, FI_EP_RDM].contains(&endpoint.kind)),
        ("protocol", endpoint.protocol == 0),
        ("msg_order", within(tx.msg_order | rx.msg_order, ORDER)),
        ("comp_order", tx.comp_order | rx.comp_order == 0),
        ("max_order_size", ordered.iter().all(|size| *size <= atomic::LONGEST)),
        (
            "op_flags",
            within(tx.op_flags, TX_FLAGS) && within(rx.op_flags, FI_COMPLETION | FI_MULTI_RECV),
        ),
        ("inject_size", tx.inject_size <= INJECT_SIZE),
        ("max_msg_size", endpoint.max_msg_size <= longest),
        (
            "iov_limit",
            tx.iov_limit.max(tx.rma_iov_limit).max(rx.iov_limit).max(domain.mr_iov_limit) <= 1,
        ),
        ("contexts", contexts.iter().all(|count| *count <= 1)),
        ("shared contexts", domain.max_ep_stx_ctx | domain.max_ep_srx_ctx == 0),
        ("data_progress", domain.data_progress != FI_PROGRESS_AUTO),
        ("cq_data_size", domain.cq_data_size <= 8),
        ("mr_key_size", domain.mr_key_size <= 8),
        ("mr_mode", domain.mr_mode != MR_BASIC),
        ("auth_key", endpoint.auth_key_size | domain.auth_key_size == 0),
    ];
    if let Some((name, _)) = conditions.iter().find(|(_, holds)| !holds) {
        return Err(name);
    }

    let mut caps = if hints.caps == 0 { CAPS } else { hints.caps | REACH };
    if caps & KINDS == 0 {
        caps |= KINDS;
    }
    for (kinds, sides) in [(FI_MSG | FI_TAGGED, MESSAGE_SIDES), (FI_RMA | FI_ATOMIC, MEMORY_SIDES)]
    {
        if caps & kinds != 0 && caps & sides == 0 {
            caps |= sides;
        }
    }
    let or = |asked, otherwise| if asked == 0 { otherwise } else { asked };
    Ok(Info {
        caps,
        address_format: 0,
        tx: fi_tx_attr {
            caps: caps & TX_CAPS,
            op_flags: tx.op_flags,
            msg_order: ORDER,
            inject_size: INJECT_SIZE,
            size: tx.size.max(QUEUE_SIZE),
            iov_limit: 1,
            rma_iov_limit: 1,
            ..Default::default()
        },
        rx: fi_rx_attr {
            caps: caps & RX_CAPS,
            op_flags: rx.op_flags,
            msg_order: ORDER,
            size: rx.size.max(QUEUE_SIZE),
            iov_limit: 1,
            ..Default::default()
        },
        endpoint: fi_ep_attr {
            kind: FI_EP_RDM,
            protocol_version: 1,
            max_msg_size: longest,
            max_order_raw_size: atomic::LONGEST,
            max_order_war_size: atomic::LONGEST,
            max_order_waw_size: atomic::LONGEST,
            // Alternating bits say that each of the 64 can be ignored on its own.
            mem_tag_format: 0xaaaa_aaaa_aaaa_aaaa,
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            ..Default::default()
        },
        domain: fi_domain_attr {
            threading: or(domain.threading, FI_THREAD_SAFE),
            control_progress: or(domain.control_progress, FI_PROGRESS_AUTO),
            data_progress: FI_PROGRESS_MANUAL,
            resource_mgmt: FI_RM_ENABLED,
            av_type: domain.av_type,
            mr_key_size: 8,
            cq_data_size: 8,
            cq_cnt: OBJECTS,
            ep_cnt: OBJECTS,
            tx_ctx_cnt: OBJECTS,
            rx_ctx_cnt: OBJECTS,
            max_ep_tx_ctx: 1,
            max_ep_rx_ctx: 1,
            cntr_cnt: OBJECTS,
            mr_iov_limit: 1,
            caps: REACH,
            mr_cnt: OBJECTS,
            ..Default::default()
        },
    })
}
