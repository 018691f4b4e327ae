//! Isolates transactions.
//!
//! What a transaction looks at through its view is *held*, by the real file's key. A change from
//! outside to something that is held dooms the transaction, or waits. During a commit, a *fence*
//! makes readers wait too.
//!
//! A function here that judges gives an error's number, or [`PASS`].

mod fence;
mod hooks;
mod members;
mod mirages;
mod notes;
mod outside;
mod read_set;
mod stores;
mod table;

use crate::kernel::program::errno::{
    EACCES, EAGAIN, EBUSY, ECANCELED, EINTR, ENOMEM, EPERM, ESTALE,
};
use crate::kernel::program::{PASS, or_else};
