//! Bounds-checked access to a frame, in the shape that the verifier can follow.

use aya_ebpf::programs::{TcContext, XdpContext};
pub use lb_common::wire::ETHERNET;

/// EtherTypes as they lie in the packet.
pub mod ether_type {
    pub const IPV4: u16 = 0x0800_u16.to_be();
    pub const IPV6: u16 = 0x86dd_u16.to_be();
    pub const VLAN: u16 = 0x8100_u16.to_be();

    #[inline(always)]
    pub const fn of(ipv6: bool) -> u16 {
        if ipv6 { IPV6 } else { IPV4 }
    }
}

/// The frame's linear part. Any helper that resizes the frame makes this stale.
#[derive(Clone, Copy)]
pub struct Frame {
    start: usize,
    end: usize,
}

impl Frame {
    #[inline(always)]
    pub fn xdp(ctx: &XdpContext) -> Self {
        // SAFETY: the kernel's context is valid. Volatile keeps both loads whole and
        // in place, which the verifier needs to see them as packet pointers.
        unsafe {
            let start = (&raw const (*ctx.ctx).data).read_volatile();
            let end = (&raw const (*ctx.ctx).data_end).read_volatile();
            Self { start: start as usize, end: end as usize }
        }
    }

    #[inline(always)]
    pub fn tc(ctx: &TcContext) -> Self {
        // SAFETY: as in `xdp`.
        unsafe {
            let start = (&raw const (*ctx.skb.skb).data).read_volatile();
            let end = (&raw const (*ctx.skb.skb).data_end).read_volatile();
            Self { start: start as usize, end: end as usize }
        }
    }

    #[inline(always)]
    pub fn length(self) -> u32 {
        (self.end - self.start) as u32
    }

    /// The `N` bytes at `offset`, if the frame has them.
    #[inline(always)]
    pub fn window<const N: usize>(self, offset: u32) -> Option<Window<N>> {
        // The mask shows the verifier a bound; no header lies further in.
        let start = self.start + (offset & 0x3fff) as usize;
        (start + N <= self.end).then_some(Window(start as *mut u8))
    }
}

/// `N` bytes of a frame. Words keep the packet's byte order.
#[derive(Clone, Copy)]
pub struct Window<const N: usize>(*mut u8);

impl<const N: usize> Window<N> {
    #[inline(always)]
    pub fn get<T: Word>(self, offset: usize) -> T {
        assert!(offset + size_of::<T>() <= N);
        // SAFETY: in bounds. x86-64 and arm64 allow unaligned packet access, whereas
        // `read_unaligned` would compile to single bytes.
        unsafe { self.0.add(offset).cast::<T>().read() }
    }

    #[inline(always)]
    pub fn set<T: Word>(self, offset: usize, value: T) {
        assert!(offset + size_of::<T>() <= N);
        // SAFETY: as in `get`.
        unsafe { self.0.add(offset).cast::<T>().write(value) }
    }

    #[inline(always)]
    pub fn part<const M: usize>(self, offset: usize) -> Window<M> {
        assert!(offset + M <= N);
        // SAFETY: in bounds.
        Window(unsafe { self.0.add(offset) })
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut u8 {
        self.0
    }
}

/// An integer, of which any bits are a valid value.
pub trait Word: Copy {}
impl Word for u8 {}
impl Word for u16 {}
impl Word for u32 {}
impl Word for u64 {}
