//! Shares a host's pace controller. The write that stores it also updates the gate's allowance.

use super::scripts;
use crate::{
    attempt::Observer,
    limit::{
        hosts::HostHandle,
        pace::{Controller, Effect},
        settings::LimitValues,
    },
    store::{
        Call, Fleet,
        replica::{Replica, Shared},
    },
};

impl Shared for HostHandle {
    type Machine = Controller;

    fn fleet(&self) -> Option<&Fleet> {
        HostHandle::fleet(self)
    }

    fn with_replica<R>(
        &self,
        act: impl FnOnce(&mut Replica<Controller>, &LimitValues) -> R,
    ) -> Option<R> {
        Some(self.update(|state| act(&mut state.controller, &state.limit)))
    }

    fn offer(&self, controller: &Controller, _: &Fleet) -> Call {
        scripts::publish(self.name(), controller.allowance())
    }

    fn synced(&self) {
        let (news, observers) = self.update(|state| {
            let observers = state.member().observers.upgrade();
            (state.news(Effect::default()), observers)
        });
        news.announce(self.name());
        observers.on_pace(&news.pace);
    }
}
